"""Keeping each attack's progress under `attacked/` in a run folder."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxpure.attacks.search import SearchState
from jaxpure.attacks.stored import UNFINISHED_KEYS, AttackedStore
from jaxpure.data.dataset import Dataset
from jaxpure.evaluation.attack_progress import AttackProgress, RaceProgress, Spent
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.older_formats import threat_of_stored_images
from jaxpure.threats.host import on_host

# From a field to its stored key. `Spent` and a search's memory keep their fields' names.
_PROGRESS_KEYS = {name: name for name in ("ids", "labels", "broken_by", "curve", "targets", "clean_margin")}
_PROGRESS_KEYS |= {"velocity": "velocity", "projected": "projected", "correct": "right", "margin_loss": "lead"}
_PROGRESS_KEYS |= {"gradients": "ticks", "zero_gradients": "zero", "not_finite_gradients": "not_finite"}
_SEARCH_KEYS = {name: name for name in ("label", "target", "finished", "curve")} | {"iteration": "tick"}
_SEARCH_KEYS |= {"key_data": "key", "clean": "x", "zero_gradients": "zero", "not_finite_gradients": "not_finite"}
_SEARCH_KEYS |= {"known_key_data": "known_key"}
_SPARED = ("spared_calls", "spared_score_calls")
"""The fields of `Spent` that are left out where they are 0."""


def _to_arrays(progress: AttackProgress, plan: AttackPlan, data: Dataset) -> dict[str, Any]:
    arrays = {key: getattr(progress, field) for field, key in _PROGRESS_KEYS.items()}
    arrays["images"] = on_host(plan.threat.image, data.floats(), progress.points)
    arrays[plan.threat.stored_as] = progress.points
    arrays |= dataclasses.asdict(progress.spent) | {"member": progress.stage}
    arrays |= {name: arrays[name] or None for name in _SPARED}
    if progress.race is not None:
        arrays |= {f"race.{field}": value for field, value in vars(progress.race).items()}
    if progress.search is not None:
        arrays |= {f"search.{key}": getattr(progress.search, field) for field, key in _SEARCH_KEYS.items()}
        arrays |= {f"search.{field}": value for field, value in progress.search.memory._asdict().items()}
    elif progress.stage < len(plan.stages):
        arrays["between_stages"] = True
    return {key: value for key, value in arrays.items() if value is not None}


def _from_arrays(arrays: Mapping[str, Any], plan: AttackPlan) -> AttackProgress:
    stage, search = int(arrays["member"]), None
    if "search.tick" in arrays:
        memory_type = plan.stages[stage].search.Memory
        memory = memory_type(*(arrays[f"search.{field}"] for field in memory_type._fields))
        shared = {field: arrays[f"search.{key}"] for field, key in _SEARCH_KEYS.items() if f"search.{key}" in arrays}
        search = SearchState(memory=memory, **shared)
    totals = {name: float(arrays[name]) for name in ("seconds", "gradients", "forwards", "selections")}
    totals |= {name: float(arrays.get(name, 0)) for name in _SPARED}
    spent = Spent(**totals, gradients_by_stage=arrays.get("gradients_by_stage"))
    per_image = {field: arrays[key] for field, key in _PROGRESS_KEYS.items() if key in arrays}
    per_image["points"] = arrays[plan.threat.stored_as]
    of_race = {key.removeprefix("race."): value for key, value in arrays.items() if key.startswith("race.")}
    return AttackProgress(
        **per_image, race=RaceProgress(**of_race) if of_race else None, spent=spent, stage=stage, search=search
    )


class AttackFiles:
    """Stores progress by attack and range of images. Plans with the same `attacked_as` share their stored progress."""

    def __init__(self, run: RunFolder) -> None:
        self._attacked, self._translation = run.path / "attacked", run.translation

    def _store(self, attack: Combination) -> AttackedStore:
        readable = "_".join(re.sub(r"[^a-z0-9-]+", "-", name.lower())[:40] for name in attack[:3])
        digest = hashlib.sha256(attack.measurement.encode()).hexdigest()
        name = self._translation.attack_folder(attack[:3], attack.budget, attack.seed)
        name = name or f"{readable}_budget-{attack.budget:.4g}_seed-{attack.seed}_{digest[:6]}"
        return AttackedStore(self._attacked / name, ".npz")

    def begun(self, plan: AttackPlan) -> list[range]:
        """The ranges of images that have progress."""
        return self._store(plan.attacked_as).ranges()

    def holds_race(self, attacked_as: Combination) -> bool:
        """Whether the attack's first stored progress is that of a race."""
        store = self._store(attacked_as)
        return any("race.queue" in (store.read(rows) or ()) for rows in store.ranges()[:1])

    def load(self, plan: AttackPlan, rows: range, data: Dataset) -> AttackProgress | None:
        """The progress on `data`, or None if there is none to resume from."""
        store, threat = self._store(plan.attacked_as), threat_of_stored_images(plan.threat, data.image_shape)
        if not store.path(rows).exists():
            return None
        progress = store.load(rows, data.floats(), threat, lambda arrays: _from_arrays(arrays, plan))
        return progress if progress and np.array_equal(progress.ids, data.ids) else None

    def save(self, plan: AttackPlan, rows: range, data: Dataset, progress: AttackProgress) -> None:
        """Replace the stored progress of those rows."""
        self._store(plan.attacked_as).write(rows, _to_arrays(progress, plan, data))

    def results(self, attacked_as: Combination, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the ids and attacked images of each finished range that overlaps those rows, without needing a plan."""
        store = self._store(attacked_as)
        for arrays in (store.read(own) for own in store.ranges() if own.start < rows.stop and rows.start < own.stop):
            if arrays and not any(key in arrays for key in UNFINISHED_KEYS):
                yield arrays["ids"], arrays["images"]
