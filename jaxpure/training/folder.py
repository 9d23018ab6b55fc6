"""A training run on disk: `training.json`, `checkpoints/`, `loss.csv` and, once it is finished, `model/`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxpure import files, hosts
from jaxpure.checkpoints.store import Model, restore_model, save_model
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError

FORMAT = 1


def trained_in(folder: Path, recipe: Mapping[str, Any], data: Dataset, train: Callable[[], Model]) -> Model:
    """The folder's finished model. `train` is called unless it is there, and only under the same recipe and data."""
    settings = {"format": FORMAT, **recipe, "images": len(data), "data": data.digest()}
    record = folder / "training.json"
    if folder.is_file() or (files.visible(folder) and not record.exists()):
        raise InputError(f"{folder} is not empty and holds no training run. Choose another --out.")
    with hosts.exclusive(folder):
        if record.exists():
            stored = files.read_json(record, FORMAT)
            files.refuse_changes(folder, stored, dict.fromkeys(stored) | settings)
        elif hosts.leads():
            files.write_json(record, settings)
        if not (folder / "model").exists():
            model = dataclasses.replace(train(), origin={"training": settings})
            if hosts.leads():
                save_model(model, folder / "model")
    return restore_model(folder / "model")
