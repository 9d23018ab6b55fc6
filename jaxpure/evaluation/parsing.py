"""From a study file's [evaluate] section and from flags to `EvaluationSettings`, and on to the table's purifiers."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.attacks.attacked_files import read_attacked
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.errors import InputError, choose_each
from jaxpure.evaluation.combinations import attack_names
from jaxpure.evaluation.papers import stated_options, stated_settings
from jaxpure.evaluation.settings import DEFAULT_ATTACK, EvaluationSettings, with_default_attack
from jaxpure.inputs.purifiers import is_user_purifier, open_purifier
from jaxpure.purifiers.catalogue import options_of, split_name
from jaxpure.purifiers.chains import ChainOptions
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.older_formats import FIRST_DEFAULT_ATTACK
from jaxpure.settings import given_keys

MAX_COMBINATIONS = 1000


def offered_to(purifier: str, settings: EvaluationSettings) -> dict[str, Any]:
    """The options that it takes if it has them and its name leaves them open: the flags', and else the protocol's."""
    flags = {key: value for key, value in settings.purifier_defaults.items() if value is not None}
    return stated_options(vars(settings), purifier) | flags


def _row_names(text: str, settings: EvaluationSettings) -> list[str]:
    bare, written = split_name(text)
    name, horizons = ":".join([bare.lower(), *map("=".join, written.items())]), settings.horizons or ()
    if is_user_purifier(text):
        name = text
        has_horizon = len(horizons) > 1 and "horizon" in open_purifier(text, offered_to(text, settings)).options.values
    else:
        has_horizon = isinstance(options_of(text, offered_to(text, settings)), ChainOptions)
    if has_horizon and len(horizons) > 1 and "horizon" not in written:
        return [f"{name}:horizon={horizon}" for horizon in horizons]
    return [name]


def with_row_names(settings: EvaluationSettings) -> EvaluationSettings:
    """With the purifiers as the table calls them: among several horizons, a chain has a name for each.

    It imports the user's code, which may start JAX.
    """
    purifiers = tuple(dict.fromkeys(name for text in settings.purifier for name in _row_names(text, settings)))
    attacks = len(settings.attack) * len(settings.gradient) + len(settings.attacked or ())
    if (rows := len(purifiers) * attacks * len(settings.budget) * len(settings.seed)) > MAX_COMBINATIONS:
        raise InputError(f"The evaluation has {rows:,} rows; the limit is {MAX_COMBINATIONS:,}.")
    return dataclasses.replace(settings, purifier=purifiers)


def default_attack_in(out: Path) -> str:
    """The default attack that a run folder began under. If its description is lost, its work tells which that was."""
    if stored := RunFolder(out, adopt=True).description():
        return stored.get("default_attack", DEFAULT_ATTACK)
    attacks = " ".join(path.name for path in out.glob("attacked/*"))
    is_older = f"_{FIRST_DEFAULT_ATTACK}_exact_" in attacks and f"_{DEFAULT_ATTACK}_" not in attacks
    return FIRST_DEFAULT_ATTACK if is_older else DEFAULT_ATTACK


def parse_evaluation(
    content: Mapping[str, Any], flags: Mapping[str, Any], out: Path | None = None
) -> EvaluationSettings:
    """From a file's keys, at the top or under [evaluate], and from flags, which win. A protocol fills what is left.

    The run folder `out`, if it has been begun, keeps its default attack.
    """
    given = given_keys("evaluate", content, flags, EvaluationSettings)
    given = with_default_attack(given, default_attack_in(out) if out else DEFAULT_ATTACK)
    typed = EvaluationSettings(**given)
    if typed.attacked and "images" not in given:
        given["images"] = min(len(read_attacked(source)[0]) for source in typed.attacked)
    if typed.protocol:
        stated = stated_settings(vars(typed) | {"attack": attack_names(typed.attack)})
        given = {"purifier": "diffpure"} | stated | given
    settings = EvaluationSettings(**given)
    return dataclasses.replace(
        settings, attack=attack_names(settings.attack), gradient=choose_each("gradient", settings.gradient, GRADIENTS)
    )
