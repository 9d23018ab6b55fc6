"""A training run on disk: `training.json`, `checkpoints/`, `loss.csv` and, once it is finished, `model/`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import restore_model, save_model
from jaxpure.data.dataset import Dataset
from jaxpure.runs import hosts
from jaxpure.runs.description import read_description, refuse_changes, write_description

FORMAT = 1


def trained_in(folder: Path, recipe: Mapping[str, Any], data: Dataset, train: Callable[[], Model]) -> Model:
    """The folder's finished model. `train` is called unless it is there, and only under the same recipe and data."""
    settings = {"format": FORMAT, **recipe, "images": len(data), "data": data.digest()}
    record = folder / "training.json"
    read_description(record, FORMAT, "training")  # Refuses a folder of other things, before locking it.
    with hosts.exclusive(folder):
        if stored := read_description(record, FORMAT, "training"):
            refuse_changes(folder, stored, settings)
        if hosts.leads():
            write_description(record, settings)
        if not (folder / "model").exists():
            model = train()
            model = dataclasses.replace(model, origin=model.origin | {"training": settings})
            if hosts.leads():
                save_model(model, folder / "model")
    return restore_model(folder / "model")
