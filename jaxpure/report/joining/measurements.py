"""Merging the records of several folders, so that each measurement appears once.

A measurement is one attack on one row of the table, under one threat model and seed.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxpure.attacks.catalogue import OUTSIDE, attack_named
from jaxpure.attacks.gradients import mode_named
from jaxpure.attacks.settings import step_within
from jaxpure.errors import InputError
from jaxpure.evaluation.combinations import Combination, attack_label
from jaxpure.evaluation.image_scores import COMBINATION
from jaxpure.names import name_in, options_in
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.joining.rows import Row
from jaxpure.report.text import count_of, threat
from jaxpure.runs.records import Records
from jaxpure.threats.norms import NORMS


class ThreatKind(NamedTuple):
    """A threat model without its budget. Worst cases and comparisons never span two kinds."""

    norm: str
    target: int | None
    quantize: bool
    known_noise: bool

    @property
    def limits(self) -> list[str]:
        """The threat model's conditions besides its norm: a target, 8-bit images or known noise."""
        limits = {
            f"target {self.target}": self.target is not None,
            "8 bits": self.quantize,
            "known noise": self.known_noise,
        }
        return [limit for limit, applies in limits.items() if applies]

    def title(self, budget: float | None = None) -> str:
        """The threat model in words, as in "L∞ 8/255, target 3"."""
        return ", ".join([threat(self.norm, budget), *self.limits])

    @property
    def order(self) -> tuple[Any, ...]:
        """The norms come in the order of their table, and a plain threat model before those with a limit."""
        return list(NORMS).index(self.norm), self.limits


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement:
    """A measurement as one folder has it. `options` are the settings that bear on the attack, if it is built in."""

    run: StoredRun
    row: Row
    stored: Combination
    images: pd.DataFrame
    options: Mapping[str, Any]

    @property
    def attack(self) -> tuple[str, str]:
        """The attack without its options, and its gradient mode."""
        return name_in(self.stored.attack) if self.options else self.stored.attack, self.stored.gradient

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of images and of noise samples."""
        return len(self.images), len(self.images.robust.iloc[0])


def length_asked_for(attack: str, settings: Mapping[str, Any]) -> dict[str, int | None]:
    """The iterations and EOT samples that an attack's label or its run's settings give, or None where neither does."""
    asked = {**settings, **options_in(attack)}
    return {key: asked[key] and int(asked[key]) for key in ("iterations", "eot")}


def _options(stored: Combination, first: pd.Series, settings: Mapping[str, Any]) -> dict[str, Any]:
    if (attack := attack_named(stored.attack)) is OUTSIDE:
        return {}
    searches = [component.search for component in (*attack.components, *attack.without_chain)]
    reads = {name for search in searches for name in search.reads} if searches else {"step"}
    options: dict[str, Any] = {"iterations": int(first.iterations)}
    if first.random and (mode_named(stored.gradient).adaptive or first.eot > 1):
        options["eot"] = int(first.eot)
    if settings["max_calls"]:  # The cap gives each purifier its own length, so only a length that was asked for counts.
        asked = length_asked_for(stored.attack, settings)
        options = {key: asked[key] for key in options}
    options["max_calls"] = settings["max_calls"]
    if "step" in reads:
        step = step_within(stored.budget, settings["step"])
        options["step"] = None if math.isclose(step, step_within(stored.budget, None)) else step
    if stored.gradient == "surrogate":
        options["surrogate"] = settings["surrogate"]
    if "last_draw" in reads and first.random:
        options["last_draw"] = 1 if settings["last_draw"] else None
    return options


def _measurements(row: Row) -> Iterator[tuple[ThreatKind, Measurement]]:
    for purifier in row.purifiers:
        run, records = purifier.run, purifier.run.records["evaluate"]
        kind = ThreatKind._make(map(run.settings.get, ThreatKind._fields))
        for key, images in records[records.purifier == purifier.name].groupby(COMBINATION, sort=False):
            stored = Combination(*key)
            yield kind, Measurement(run, row, stored, images, _options(stored, images.iloc[0], run.settings))


def _joined_keys(measurements: Sequence[Measurement]) -> Iterator[Combination]:
    """Each measurement under its row's name. An attack's label shows the options that vary between folders."""
    values: dict[tuple[Any, ...], set[Any]] = collections.defaultdict(set)
    for each in measurements:
        for option, value in each.options.items():
            values[each.attack, option].add(value)
    for each in measurements:
        shown = (
            f"{option}={value}"
            for option, value in each.options.items()
            if value is not None and len(values[each.attack, option]) > 1
        )
        yield each.stored._replace(purifier=each.row.name, attack=":".join([each.attack[0], *shown]))


def _refuse_disagreement(kind: ThreatKind, kept: Measurement, other: Measurement) -> None:
    """Compare the predicted classes, on the images and the noise samples that both have."""
    both, draws = kept.images.merge(other.images, on="image"), min(kept.size[1], other.size[1])
    differs = np.zeros(len(both), bool)
    for side in ("clean", "robust") if len(both) else ():
        first, second = (np.stack(both[f"{side}_{own}"].tolist())[:, :draws] for own in "xy")
        differs |= (first != second).any(1)
    if differs.any():
        raise InputError(
            f"{kept.run.path} and {other.run.path} disagree. Both measured {kept.row.name} under "
            f"{attack_label(*kept.attack)} at {kind.title(kept.stored.budget)} with seed {kept.stored.seed}, but their "
            f"predictions differ on {differs.sum():,} of {count_of(len(both))}. A different device, precision, "
            "list of budgets or version of the code can cause this. Leave out the folder that you trust less."
        )


class JoinedRecords(NamedTuple):
    """The records under one kind of threat model, and the fullest copy of each measurement by its key in them."""

    kind: ThreatKind
    records: Records
    measurements: dict[Combination, Measurement]


def _joined(kind: ThreatKind, measurements: Sequence[Measurement]) -> JoinedRecords:
    copies: dict[Combination, list[Measurement]] = collections.defaultdict(list)
    for key, measurement in zip(_joined_keys(measurements), measurements, strict=True):
        copies[key].append(measurement)
    places = {
        (run, name): table.groupby(COMBINATION, sort=False).indices
        for run in dict.fromkeys(each.run for each in measurements)
        for name, table in run.records.items()
    }
    parts: dict[str, list[pd.DataFrame]] = collections.defaultdict(list)
    for key, own in copies.items():
        own.sort(key=lambda each: each.size, reverse=True)
        for other in own[1:]:
            _refuse_disagreement(kind, own[0], other)
        # A copy may have what the fullest lacks, such as checks or selection results.
        having = {
            name: each for each in reversed(own) for name in each.run.records if each.stored in places[each.run, name]
        }
        for name, each in having.items():
            table = each.run.records[name].iloc[places[each.run, name][each.stored]]
            parts[name].append(table.assign(purifier=key.purifier, attack=key.attack))
    records = {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}
    return JoinedRecords(kind, records, {key: own[0] for key, own in copies.items()})


def join_records(rows: Sequence[Row]) -> list[JoinedRecords]:
    """The rows' records for each kind of threat model. Two folders that disagree on a measurement are refused."""
    by_kind: dict[ThreatKind, list[Measurement]] = collections.defaultdict(list)
    for kind, measurement in (found for row in rows for found in _measurements(row)):
        by_kind[kind].append(measurement)
    return [_joined(kind, by_kind[kind]) for kind in sorted(by_kind, key=lambda kind: kind.order)]
