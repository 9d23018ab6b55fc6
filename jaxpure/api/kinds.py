"""The kinds of run, and the way from a study's tables and flags to one. JAX is imported only when a run is parsed."""

import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxpure.activity import doing
from jaxpure.attacks.settings import PGDSettings
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.errors import InputError, choose
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.inputs.settings import InputSettings
from jaxpure.settings import declared, given_keys, same_value
from jaxpure.study.settings import EXPERIMENTS, Study

if TYPE_CHECKING:
    from jaxpure.runs.run import Run

Table = Mapping[str, Any]


def _with_one_purifier(flags: Table, run: str) -> dict[str, Any]:
    if not isinstance(purifiers := flags.get("purifier"), list):
        return dict(flags)
    if len(purifiers) != 1:
        raise InputError(f"{run} accepts only one purifier. Run each purifier with its own --out.")
    return {**flags, "purifier": purifiers[0]}


def _parse_evaluation(content: Table, flags: Table, out: Path) -> EvaluationSettings:
    from jaxpure.evaluation.parsing import parse_evaluation

    return parse_evaluation(content, flags, out)


def _parse_certificates(content: Table, flags: Table, out: Path) -> CertificateSettings:
    from jaxpure.runs.folder import RunFolder
    from jaxpure.runs.older_formats import skip_as_begun

    given = given_keys("certify", content, _with_one_purifier(flags, "A certification"), CertificateSettings)
    given["default_skip"] = skip_as_begun(RunFolder(out, adopt=True).begun_under())
    return CertificateSettings(**given)


def _parse_study(content: Table, flags: Table, out: Path) -> Study:
    from jaxpure.study.parsing import parse_study

    known = {name for kind in (Study, PGDSettings, *EXPERIMENTS.values()) for name in declared(kind)}
    for name in flags.keys() - known:
        for section, kind in KINDS.items():
            if name in declared(kind.settings):
                raise InputError(
                    f"--{name.replace('_', '-')} applies only to {kind.plural}, and this study has no [{section}] "
                    "section."
                )
        choose("setting", name, sorted(known))
    return parse_study(content, _with_one_purifier(flags, "An experiment"))


class RunKind(NamedTuple):
    """`opener` names the function that loads a run. Progress is in `unit`, and a dry run leaves out `not_timed`."""

    plural: str
    settings: type[InputSettings]
    parse: Callable[[Table, Table, Path], InputSettings]
    opener: str
    unit: str
    not_timed: str

    def open(self, settings: InputSettings, out: Path) -> "Run":
        """Load and check everything that the settings name."""
        opener = pkgutil.resolve_name(f"jaxpure.{self.opener}")
        with doing("Preparing the run"):
            return opener(settings, out)

    def unit_for(self, settings: InputSettings) -> str:
        """What the run's progress counts."""
        return self.unit if settings.stops_early else "evaluations"


KINDS = {
    "evaluate": RunKind(
        "evaluations",
        EvaluationSettings,
        _parse_evaluation,
        "evaluation.run:open_evaluation",
        "network calls",
        "compiling, the selection samples and the checks",
    ),
    "certify": RunKind(
        "certificates",
        CertificateSettings,
        _parse_certificates,
        "certificates.run:open_certificates",
        "noise samples",
        "compiling",
    ),
    "study": RunKind(
        "experiments",
        Study,
        _parse_study,
        "study.run:open_study",
        "evaluations done or skipped",
        "compiling and attacks",
    ),
}


def kind_of(content: Table) -> RunKind:
    """An evaluation if the tables have [evaluate], a certification if [certify], and else the paper's experiments."""
    return KINDS[next((name for name in KINDS if name in map(str.lower, content)), "study")]


def read_tables(study: str, flags: Table, out: Path) -> Table:
    """The tables that a command's name, a shipped study's name or a study file stands for, in the run folder `out`."""
    from jaxpure.runs.folder import RunFolder
    from jaxpure.runs.older_formats import shipped_study_as_begun
    from jaxpure.runs.study_files import read_study, shipped_studies

    name = study.lower()
    if name in ("evaluate", "certify", *EXPERIMENTS):
        is_tangent = name == "injection" and same_value(flags.get("method"), "tangent")
        return {name: {}} | ({"coupling": "shared"} if is_tangent else {})
    if name in shipped_studies():
        return shipped_study_as_begun(read_study(study), RunFolder(out, adopt=True).description())
    return read_study(study)
