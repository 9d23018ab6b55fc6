"""Building a `Study` from the tables of a study file and from flags."""

from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.settings import PGDSettings
from jaxpure.diffusion.sampler import SAMPLERS
from jaxpure.errors import InputError, choose
from jaxpure.inputs.purifiers import method_of
from jaxpure.settings import Settings, declared, proper_keys
from jaxpure.study.chains import check_chains
from jaxpure.study.settings import EXPERIMENTS, Experiment, Study

_SECTIONS: dict[str, type[Settings]] = {"attack": PGDSettings, **EXPERIMENTS}


def _taken(table: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Remove from a table, and return, the values of that class's settings."""
    return {key: table.pop(key) for key in declared(kind) if key in table}


def parse_study(content: Mapping[str, Any], flags: Mapping[str, Any]) -> Study:
    """Build a study from a file's tables and from flags. A flag overrides the file.

    A flag applies to the section that has a setting of its name. A setting that all experiments share may also appear
    at the top of the file, and then applies to each experiment that does not set it.
    """
    top, flags = proper_keys("study", content, Study, tuple(declared(Experiment))), dict(flags)
    common_in_file, common_flags = _taken(top, Experiment), _taken(flags, Experiment)
    top.setdefault("attack", {})
    for name, kind in _SECTIONS.items():
        own_flags = _taken(flags, kind)
        if name in top:
            section = proper_keys(name, top[name], kind)
            section = common_in_file | section | common_flags if name in EXPERIMENTS else section
            top[name] = kind.from_table(section | own_flags, name)
        elif own_flags:
            raise InputError(
                f"{next(iter(own_flags))} is a setting of the {name} experiment, which this study does not run."
            )
    if "sampler" in flags:
        top.pop("accuracy_sampler", None)
    study = Study(**top | flags)
    study.sampler = choose("sampler", study.sampler, SAMPLERS)
    if study.accuracy_sampler is not None:
        study.accuracy_sampler = choose("sampler", study.accuracy_sampler, SAMPLERS)
    if not study.purifier or method_of(study.purifier):  # A user's code may start JAX, so it waits for `open_study`.
        check_chains(study)
    return study
