"""From a study file's [evaluate] section and from flags to `EvaluationSettings`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.checkpoints.purifiers import is_user_purifier
from jaxpure.errors import InputError, choose_each
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.purifiers.catalogue import options_of, split_name
from jaxpure.purifiers.chains import ChainOptions
from jaxpure.settings import proper_keys

MAX_COMBINATIONS = 1000


def _row_names(text: str, settings: EvaluationSettings) -> list[str]:
    """What the table calls a purifier. Among several horizons, a chain has a name for each."""
    if is_user_purifier(text):
        return [text]
    is_chain = isinstance(options_of(text, settings.purifier_defaults), ChainOptions)
    bare, written = split_name(text)
    name, horizons = ":".join([bare.lower(), *map("=".join, written.items())]), settings.horizons or ()
    if is_chain and len(horizons) > 1 and "horizon" not in written:
        return [f"{name}:horizon={horizon}" for horizon in horizons]
    return [name]


def parse_evaluation(content: Mapping[str, Any], flags: Mapping[str, Any]) -> EvaluationSettings:
    """From a file's keys, at the top or under [evaluate], and from flags, which win."""
    top = proper_keys("study", content, EvaluationSettings, ("evaluate",))
    section = proper_keys("evaluate", top.pop("evaluate", {}), EvaluationSettings)
    typed = EvaluationSettings(**top | section | proper_keys("evaluate", flags, EvaluationSettings))
    settings = dataclasses.replace(
        typed,
        attack=choose_each("attack", typed.attack, ATTACKS),
        gradient=choose_each("gradient", typed.gradient, GRADIENTS),
        purifier=tuple(dict.fromkeys(name for text in typed.purifier for name in _row_names(text, typed))),
    )
    rows = len(settings.purifier) * len(settings.attack) * len(settings.gradient)
    if rows > MAX_COMBINATIONS:
        raise InputError(f"The evaluation has {rows:,} rows; the limit is {MAX_COMBINATIONS:,}.")
    return settings
