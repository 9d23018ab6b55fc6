"""From a study's tables and from flags to its settings, and from those to a run. It imports no JAX until asked."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxpure.attacks.settings import PGDSettings
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.errors import InputError, choose
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.settings import declared, given_keys
from jaxpure.study.settings import EXPERIMENTS, Study

if TYPE_CHECKING:
    from jaxpure.runs.run import Run

RunSettings = Study | EvaluationSettings | CertificateSettings


def command_content(name: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The study that a command stands for."""
    is_tangent = name == "injection" and str(flags.get("method")).lower() == "tangent"
    return {name: {}} | ({"coupling": "shared"} if is_tangent else {})


def _parse_study(content: Mapping[str, Any], flags: Mapping[str, Any]) -> Study:
    from jaxpure.study.parsing import parse_study

    known = {name for kind in (Study, PGDSettings, *EXPERIMENTS.values()) for name in declared(kind)}
    for name in flags.keys() - known:
        for section, kind in (("evaluate", EvaluationSettings), ("certify", CertificateSettings)):
            if name in declared(kind):
                works = "evaluations" if section == "evaluate" else "certificates"
                raise InputError(f"--{name.replace('_', '-')} belongs to {works}, and this study has no [{section}].")
        choose("setting", name, sorted(known))
    flags = dict(flags)
    if isinstance(flags.get("purifier"), list):
        flags["purifier"], *more = flags["purifier"]
        if more:
            raise InputError("An experiment follows one purifier. Give each its own --out.")
    return parse_study(content, flags)


def parse_run(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, *, shipped: bool = False) -> RunSettings:
    """An evaluation if the tables have [evaluate], a certification if [certify], and else the paper's experiments."""
    sections = set(map(str.lower, content))
    if "evaluate" in sections:
        from jaxpure.evaluation.parsing import parse_evaluation

        return parse_evaluation(
            content, {name: value for name, value in flags.items() if not _is_empty_text(value)}, out
        )
    if "certify" in sections:
        given = given_keys("certify", content, flags, CertificateSettings)
        if isinstance(given.get("purifier"), list) and len(given["purifier"]) == 1:
            (given["purifier"],) = given["purifier"]
        return CertificateSettings(**given)
    from jaxpure.study.run import as_begun

    return _parse_study(as_begun(content, out) if shipped else content, flags)


def _is_empty_text(value: Any) -> bool:
    return isinstance(value, str) and not value


def open_run(settings: RunSettings, out: Path) -> "Run":
    """Load and check everything that the settings name."""
    from jaxpure.certificates.run import open_certificates
    from jaxpure.evaluation.run import open_evaluation
    from jaxpure.study.run import open_study

    if isinstance(settings, Study):
        return open_study(settings, out)
    return (
        open_evaluation(settings, out) if isinstance(settings, EvaluationSettings) else open_certificates(settings, out)
    )


def unit_of(settings: RunSettings) -> str:
    """What its progress counts."""
    if isinstance(settings, Study) and settings.stops_early:
        return "evaluations made or spared"
    return {Study: "evaluations", EvaluationSettings: "network calls", CertificateSettings: "draws"}[type(settings)]
