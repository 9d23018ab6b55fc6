"""A training run on disk: `training.json`, `checkpoints/`, `loss.csv` and, once it is finished, `model/`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import restore_model, save_model
from jaxpure.data.dataset import Dataset
from jaxpure.devices import hosts
from jaxpure.inputs.precision import resolve
from jaxpure.runs.description import read_description, refuse_changes, write_description
from jaxpure.runs.older_formats import digest_as_begun, upgraded_training
from jaxpure.training.settings import Training

FORMAT = 1


def _precision(training: Training, stored: Mapping[str, Any] | None) -> str:
    if training.precision != "auto":
        return training.precision
    if stored:
        return stored["precision"]
    return "float32" if resolve("auto", "derivatives", jax.default_backend()) == "float32" else training.on_accelerators


def begun_with(folder: Path) -> str | None:
    """The digest of the data that the folder's training was begun with, or None for a new folder."""
    stored = read_description(folder / "training.json", FORMAT, "training")
    return stored["data"] if stored else None


def refuse_other_flags(folder: Path, training: Training, names: Collection[str]) -> None:
    """Refuse a folder that was begun with other values of those settings, which it stores under the same names."""
    if stored := read_description(folder / "training.json", FORMAT, "training"):
        before = {name: value for name, value in upgraded_training(stored).items() if name in names}
        refuse_changes(folder, before, {name: getattr(training, name) for name in before})


def trained_in(
    folder: Path, training: Training, recipe: Mapping[str, Any], data: Dataset, train: Callable[[str], Model]
) -> Model:
    """Return the folder's model, calling `train(precision)` if there is none. A changed recipe or data is refused."""
    digest = digest_as_begun(data, begun_with(folder))  # This refuses an unrelated folder, before it is locked.
    settings = {"format": FORMAT, **recipe, "images": len(data), "channels": data.channels, "data": digest}
    record = folder / "training.json"
    with hosts.exclusive(folder):
        stored = read_description(record, FORMAT, "training")
        stored = stored and upgraded_training(stored)
        settings |= {"precision": _precision(training, stored), "deterministic": training.deterministic}
        if stored:
            refuse_changes(folder, stored, settings)
        if hosts.leads():
            write_description(record, settings)
        if not (folder / "model").exists():
            model = train(settings["precision"])
            model = dataclasses.replace(model, origin=model.origin | {"training": settings})
            if hosts.leads():
                save_model(model, folder / "model")
    return restore_model(folder / "model")
