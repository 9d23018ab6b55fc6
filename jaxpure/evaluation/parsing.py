"""From a study file's [evaluate] section and from flags to `EvaluationSettings`, and on to the table's purifiers."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxpure.attacks.attacked_files import read_attacked
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.errors import InputError, choose_each
from jaxpure.evaluation.papers import stated_options, stated_settings
from jaxpure.evaluation.settings import (
    DEFAULT_ATTACK,
    PROTOCOL_VERSION,
    EvaluationOptions,
    EvaluationSettings,
    with_default_attack,
)
from jaxpure.inputs.attacks import distinct_attacks
from jaxpure.inputs.purifiers import PurifierSource, method_of, open_purifier, purifier_options
from jaxpure.names import Named
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.older_formats import default_attack_of_work, protocol_options_as_begun, protocol_settings_as_begun
from jaxpure.settings import declared, given_keys

MAX_COMBINATIONS = 1000
_Options = TypeVar("_Options", bound=EvaluationOptions)


def _offered_to(purifier: Named, settings: EvaluationSettings) -> dict[str, Any]:
    """The options that a purifier takes if it has them and leaves them open: the flags', and else the protocol's."""
    flags = {key: value for key, value in settings.purifier_defaults.items() if value is not None}
    stored, method = settings.as_stored(), method_of(purifier)
    return protocol_options_as_begun(stated_options(stored, method), stored, method) | flags


def _rows_of(named: Named, settings: EvaluationSettings) -> Iterator[Named]:
    if method_of(named) and named.source is not None:  # A built-in purifier has one spelling.
        named = Named.parse(":".join([named.source.lower(), *map("=".join, named.options.items())]))
    horizons = () if "horizon" in named.options else settings.horizons or ()
    if len(horizons) > 1 and "horizon" in purifier_options(named, _offered_to(named, settings)).values:
        yield from (named.with_option("horizon", horizon) for horizon in horizons)
    else:
        yield named


def open_purifiers(settings: EvaluationSettings) -> list[PurifierSource]:
    """The purifiers of the table's rows: among several horizons, a chain has a row for each.

    This imports the user's code, which may start JAX.
    """
    purifiers = dict.fromkeys(row for named in settings.purifier for row in _rows_of(named, settings))
    attacks = len(settings.attack) * len(settings.gradient) + len(settings.attacked or ())
    if (rows := len(purifiers) * attacks * len(settings.budget) * len(settings.seed)) > MAX_COMBINATIONS:
        raise InputError(f"The evaluation has {rows:,} rows; the limit is {MAX_COMBINATIONS:,}.")
    return [open_purifier(named, _offered_to(named, settings), settings.in_torch) for named in purifiers]


def default_attack_in(out: Path) -> str:
    """The default attack that a run folder began under."""
    stored = RunFolder(out, adopt=True).description()
    return stored.get("default_attack", DEFAULT_ATTACK) if stored else default_attack_of_work(out, DEFAULT_ATTACK)


def with_protocol(kind: type[_Options], given: Mapping[str, Any], **of_data: Any) -> _Options:
    """Make the settings from the `given` ones, and from their protocol where they leave a value open.

    `of_data` stands in for the settings `data` and `crop`, where `kind` has none.
    """
    settings = kind(**given)
    if settings.protocol:
        attacks = [attack.label for attack in distinct_attacks(settings.attack)]
        stored = settings.as_stored() | of_data | {"attack": attacks}
        stated: dict[str, Any] = protocol_settings_as_begun(stated_settings(stored), stored) | {"purifier": "diffpure"}
        settings = kind(**{key: value for key, value in stated.items() if key in declared(kind)} | dict(given))
    gradients = choose_each("gradient", settings.gradient, GRADIENTS)
    return dataclasses.replace(settings, attack=distinct_attacks(settings.attack), gradient=gradients)


def parse_evaluation(
    content: Mapping[str, Any], flags: Mapping[str, Any], out: Path | None = None
) -> EvaluationSettings:
    """Read a file's keys, at the top or under [evaluate], and the flags, which win.

    The run folder `out`, if it has been begun, keeps its default attack, its version of the protocol and its subsets.
    """
    flags = {name: value for name, value in flags.items() if not (isinstance(value, str) and not value)}
    given = given_keys("evaluate", content, flags, EvaluationSettings)
    given = with_default_attack(given, default_attack_in(out) if out else DEFAULT_ATTACK)
    if "images" not in given and (attacked := EvaluationSettings(**given).attacked):
        given["images"] = min(len(read_attacked(source)[0]) for source in attacked)
    begun = RunFolder(out, adopt=True).begun_under() if out else {}
    if given.get("protocol") and begun.get("subset_size"):
        given.setdefault("subset_size", begun["subset_size"])
    given["protocol_version"] = (begun.get("protocol_version") or PROTOCOL_VERSION) if given.get("protocol") else None
    return with_protocol(EvaluationSettings, given)
