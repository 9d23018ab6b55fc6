"""Parsing flags and a study file's [evaluate] section into `EvaluationSettings`, and opening the purifiers."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxpure.attacks.attacked_files import read_attacked
from jaxpure.attacks.catalogue import attack_named
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.errors import InputError, choose_each
from jaxpure.evaluation.papers import stated_options, stated_settings
from jaxpure.evaluation.settings import (
    DEFAULT_ATTACK,
    PROTOCOL_VERSIONS,
    EvaluationOptions,
    EvaluationSettings,
    with_default_attack,
)
from jaxpure.inputs.attacks import distinct_attacks
from jaxpure.inputs.purifiers import PurifierSource, method_of, open_purifier, purifier_options
from jaxpure.names import Named
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.older_formats import default_attack_of_work, protocol_options_as_begun, protocol_settings_as_begun
from jaxpure.settings import declared, given_keys

MAX_COMBINATIONS = 1000
_Options = TypeVar("_Options", bound=EvaluationOptions)


def _offered_to(purifier: Named, settings: EvaluationSettings) -> dict[str, Any]:
    """The options for a purifier that has them and does not set them: from the flags, or else from the protocol."""
    flags = {key: value for key, value in settings.purifier_defaults.items() if value is not None}
    stored, method = settings.as_stored(), method_of(purifier)
    return protocol_options_as_begun(stated_options(stored, method), stored, method) | flags


def _rows_of(named: Named, settings: EvaluationSettings) -> Iterator[Named]:
    if method_of(named) and named.source is not None and not named.own_label:  # A built-in one has one spelling.
        named = Named.parse(":".join([named.source.lower(), *map("=".join, named.options.items())]))
    horizons = () if "horizon" in named.options else settings.horizons or ()
    if len(horizons) > 1 and "horizon" in purifier_options(named, _offered_to(named, settings)).values:
        yield from (named.with_option("horizon", horizon) for horizon in horizons)
    else:
        yield named


def distinct_purifiers(purifiers: Iterable[Named]) -> list[Named]:
    """The purifiers without repeats. A label must identify one purifier, and must not be the name of another."""
    by_label: dict[str, Named] = {}
    for named in purifiers:
        if named.own_label in PURIFIERS and named.own_label != method_of(named):
            raise InputError(f"The label {named.own_label!r} is the name of a built-in purifier. Choose another label.")
        first = by_label.setdefault(named.label, named)
        if first.unlabelled != named.unlabelled or (callable(named.source) and first.source is not named.source):
            raise InputError(f"Two purifiers have the label {named.label!r}. Give each a label of its own.")
    return list(by_label.values())


def open_purifiers(settings: EvaluationSettings) -> list[PurifierSource]:
    """Open the purifier of each row of the table. With several horizons, a diffusion purifier has a row for each.

    This imports the user's code, which may start JAX.
    """
    purifiers = distinct_purifiers(row for named in settings.purifier for row in _rows_of(named, settings))
    attacks = len(settings.attack) * len(settings.gradient) + len(settings.attacked or ())
    if (rows := len(purifiers) * attacks * len(settings.budget) * len(settings.seed)) > MAX_COMBINATIONS:
        raise InputError(
            f"The evaluation has {rows:,} combinations of purifier, attack, gradient mode, budget and seed, but the "
            f"limit is {MAX_COMBINATIONS:,}. Split it into several runs."
        )
    return [open_purifier(named, _offered_to(named, settings), settings.in_torch) for named in purifiers]


def default_attack_in(out: Path) -> str:
    """The default attack that a run folder was begun with."""
    stored = RunFolder(out, adopt=True).description()
    return stored.get("default_attack", DEFAULT_ATTACK) if stored else default_attack_of_work(out, DEFAULT_ATTACK)


def _listed_eot(value: Any) -> tuple[int, ...]:
    single = declared(EvaluationOptions)["eot"]
    return dataclasses.replace(single, annotation=tuple[int, ...]).read(value) or ()


def _at_each_eot(attack: Named, counts: tuple[int, ...]) -> list[Named]:
    if attack.is_code or "eot" in attack.options:
        return [attack]
    return [attack.with_option("eot", count) for count in counts]


def _with_norm(given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the norm that an attack implies to the given settings. Refuse an attack that does not support the norm."""
    own = declared(EvaluationOptions)
    attacks = [
        named.label for named in distinct_attacks(own["attack"].read(given.get("attack", ()))) if not named.is_code
    ]
    implied = (norms[0] for name in attacks if len(norms := attack_named(name).norms) == 1)
    norm = own["norm"].read(given["norm"]) if "norm" in given else next(implied, own["norm"].default)
    for name in attacks:
        if (norms := attack_named(name).norms) and norm not in norms:
            raise InputError(
                f"The attack {name} supports the norm {' or '.join(norms)}, but this run's norm is {norm}. A run has "
                "one norm, so change --norm or the attack. The attacks auto, staged and pgd support every norm."
            )
    return dict(given) if norm == own["norm"].default else {**given, "norm": norm}


def with_protocol(kind: type[_Options], given: Mapping[str, Any], **of_data: Any) -> _Options:
    """Make the settings from the `given` values, and take any value that is not given from their protocol.

    `of_data` supplies the settings `data` and `crop` if `kind` does not have them. A list in `eot` makes one attack for
    each of its values.
    """
    counts = _listed_eot(given.get("eot"))
    given = {key: value for key, value in _with_norm(given).items() if key != "eot"}
    given |= {"eot": counts[0]} if len(counts) == 1 else {}
    settings = kind(**given)
    if settings.protocol:
        attacks = [attack.label for attack in distinct_attacks(settings.attack)]
        stored = settings.as_stored() | of_data | {"attack": attacks}
        stated: dict[str, Any] = protocol_settings_as_begun(stated_settings(stored), stored) | {"purifier": "diffpure"}
        settings = kind(**{key: value for key, value in stated.items() if key in declared(kind)} | dict(given))
    gradients = choose_each("gradient", settings.gradient, GRADIENTS)
    asked = settings.attack
    if len(counts) > 1:
        asked = tuple(variant for attack in asked for variant in _at_each_eot(attack, counts))
    return dataclasses.replace(settings, attack=distinct_attacks(asked), gradient=gradients)


def parse_evaluation(
    content: Mapping[str, Any], flags: Mapping[str, Any], out: Path | None = None
) -> EvaluationSettings:
    """Read a file's keys, at the top or under [evaluate], and the flags, which override them.

    The run folder `out`, if it has been begun, keeps its default attack, its version of the protocol and its subsets.
    """
    flags = {name: value for name, value in flags.items() if not (isinstance(value, str) and not value)}
    given = given_keys("evaluate", content, flags, EvaluationSettings)
    given = with_default_attack(given, default_attack_in(out) if out else DEFAULT_ATTACK)
    if "images" not in given and (attacked := declared(EvaluationSettings)["attacked"].read(given.get("attacked"))):
        given["images"] = min(len(read_attacked(source)[0]) for source in attacked)
    begun = RunFolder(out, adopt=True).begun_under() if out else {}
    if given.get("protocol") and begun.get("subset_size"):
        given.setdefault("subset_size", begun["subset_size"])
    protocol = declared(EvaluationSettings)["protocol"].read(given.get("protocol"))
    given["protocol_version"] = protocol and (begun.get("protocol_version") or PROTOCOL_VERSIONS[protocol])
    return with_protocol(EvaluationSettings, given)
