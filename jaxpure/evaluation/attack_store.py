"""Where an attack's progress is kept: in a run folder, or in memory for the length of a Python call."""

import contextlib
import copy
import dataclasses
import hashlib
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxpure.attacks.search import SearchState
from jaxpure.attacks.stored import UNFINISHED_KEYS, could_be_attacks, files_by_rows, named_by_rows, with_room_for_bytes
from jaxpure.data.dataset import Dataset
from jaxpure.evaluation.attack_progress import AttackProgress, RaceProgress, Spent
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.storage import files

_log = logging.getLogger("jaxpure")

# From a field to its key in run folders of format 1. `Spent` and a search's memory keep their fields' names.
_PROGRESS_KEYS = {name: name for name in ("ids", "labels", "images", "right", "broken_by", "curve", "lead", "targets")}
_PROGRESS_KEYS |= {"velocity": "velocity", "projected": "projected"}
_PROGRESS_KEYS |= {"gradients": "ticks", "zero_gradients": "zero", "not_finite_gradients": "not_finite"}
_SEARCH_KEYS = {name: name for name in ("label", "target", "tick", "finished", "curve")}
_SEARCH_KEYS |= {"key_data": "key", "clean": "x", "zero_gradients": "zero", "not_finite_gradients": "not_finite"}


def _to_arrays(progress: AttackProgress, plan: AttackPlan) -> dict[str, Any]:
    arrays = {key: getattr(progress, field) for field, key in _PROGRESS_KEYS.items()}
    arrays |= dataclasses.asdict(progress.spent) | {"member": progress.stage}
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
        search = SearchState(memory=memory, **{field: arrays[f"search.{key}"] for field, key in _SEARCH_KEYS.items()})
    totals = {name: float(arrays[name]) for name in ("seconds", "gradients", "forwards", "selections")}
    spent = Spent(**totals, gradients_by_stage=arrays.get("gradients_by_stage"))
    per_image = {field: arrays[key] for field, key in _PROGRESS_KEYS.items() if key in arrays}
    of_race = {key.removeprefix("race."): value for key, value in arrays.items() if key.startswith("race.")}
    return AttackProgress(
        **per_image, race=RaceProgress(**of_race) if of_race else None, spent=spent, stage=stage, search=search
    )


def _digest(path: Path, arrays: Mapping[str, Any]) -> str:
    """Of the arrays and of the place that they belong in."""
    digest = hashlib.sha256(f"{path.parent.name}/{path.name}".encode())
    for key in sorted(arrays):
        array = np.asarray(arrays[key])
        digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _read(path: Path) -> dict[str, Any] | None:
    """The file's arrays, or None if it is damaged. A file from before there were hashes is taken as it is."""
    with contextlib.suppress(zipfile.BadZipFile, zlib.error, ValueError, TypeError, LookupError, EOFError):
        with path.open("rb") as handle, np.load(handle, allow_pickle=False) as stored:
            arrays = dict(stored)
        digest = arrays.pop("sha256", None)
        if digest is None or str(digest) == _digest(path, arrays):
            return arrays
    return None


class AttackStore(Protocol):
    """Progress by attack and range of images. Plans that are `attacked_as` the same share theirs."""

    def begun(self, plan: AttackPlan) -> list[range]:
        """The ranges that have progress."""

    def load(self, plan: AttackPlan, rows: range, data: Dataset) -> AttackProgress | None:
        """A copy of the progress on `data`, or None if there is none to go on from."""

    def save(self, plan: AttackPlan, rows: range, progress: AttackProgress) -> None:
        """Replace it with a copy of this, whole or not at all."""

    def results(self, attacked_as: Combination, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and attacked images of each finished range that meets those rows. It needs no plan of the attack."""
        return iter(())


class AttacksInMemory(AttackStore):
    """Enough to go on after the device ran out of memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Combination, range], AttackProgress] = {}

    def begun(self, plan: AttackPlan) -> list[range]:
        return [rows for combination, rows in self._kept if combination == plan.attacked_as]

    def load(self, plan: AttackPlan, rows: range, data: Dataset) -> AttackProgress | None:
        return copy.deepcopy(self._kept.get((plan.attacked_as, rows)))

    def save(self, plan: AttackPlan, rows: range, progress: AttackProgress) -> None:
        self._kept[plan.attacked_as, rows] = copy.deepcopy(progress)


class AttackFiles(AttackStore):
    """Under `attacked/` in a run folder: a folder for each attack, and in it an `.npz` for each range."""

    def __init__(self, run: Path, implied: Mapping[str, Any]) -> None:
        self._attacked, self._implied = run / "attacked", implied

    def _folder(self, attack: Combination) -> Path:
        readable = "_".join(re.sub(r"[^a-z0-9-]+", "-", name.lower())[:40] for name in attack[:3])
        readable += "" if attack.is_implied(self._implied) else f"_budget-{attack.budget:.4g}_seed-{attack.seed}"
        digest = hashlib.sha256(attack.measurement(self._implied).encode()).hexdigest()
        return self._attacked / f"{readable}_{digest[:6]}"

    def _path(self, plan: AttackPlan, rows: range) -> Path:
        return named_by_rows(self._folder(plan.attacked_as), rows, ".npz")

    def begun(self, plan: AttackPlan) -> list[range]:
        return list(files_by_rows(self._folder(plan.attacked_as), ".npz"))

    def load(self, plan: AttackPlan, rows: range, data: Dataset) -> AttackProgress | None:
        path = self._path(plan, rows)
        if not path.exists():
            return None
        with contextlib.suppress(ValueError, TypeError, LookupError):
            progress = _from_arrays(_read(path) or {}, plan)
            # Format 2 rounded to 8 bits without regard to the budget.
            ball = with_room_for_bytes(plan.ball, data.image_shape) if plan.options.quantize else plan.ball
            if np.array_equal(progress.ids, data.ids) and could_be_attacks(progress.images, data.floats(), ball):
                return progress
        _log.warning("%s is damaged or altered, so its attack starts again.", path)
        return None

    def save(self, plan: AttackPlan, rows: range, progress: AttackProgress) -> None:
        path, arrays = self._path(plan, rows), _to_arrays(progress, plan)
        with files.atomic(path) as partial:
            np.savez(partial, allow_pickle=False, sha256=_digest(path, arrays), **arrays)

    def results(self, attacked_as: Combination, rows: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for own, path in files_by_rows(self._folder(attacked_as), ".npz").items():
            arrays = _read(path) if own.start < rows.stop and rows.start < own.stop else None
            if arrays and not any(key in arrays for key in UNFINISHED_KEYS):
                yield arrays["ids"], arrays["images"]
