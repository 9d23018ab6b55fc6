"""Converted and trained models on disk: `model.json` beside an Orbax checkpoint. Needs no PyTorch."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpure.activity import doing
from jaxpure.checkpoints.families import FAMILIES
from jaxpure.checkpoints.model import Model, config_fields, variables
from jaxpure.checkpoints.registry import is_registered
from jaxpure.errors import InputError
from jaxpure.models.schedules import Schedule
from jaxpure.storage import files

FORMAT = 2
DESCRIPTION = "model.json"


def without_other_hosts() -> Any:
    """Orbax's options for reading or writing without the other hosts."""
    import orbax.checkpoint as ocp

    if jax.process_count() == 1:
        return ocp.options.MultiprocessingOptions()
    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(index, {index}, uuid.uuid4().hex)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer(multiprocessing_options=without_other_hosts())


@doing("Saving the model")
def save_model(model: Model, folder: Path) -> None:
    """Write a new model folder atomically, so that a failed write leaves no partial folder."""
    weights = {path: np.asarray(variable.get_value()) for path, variable in variables(model.network).items()}
    description = {
        "format": FORMAT,
        "architecture": model.architecture,
        "config": config_fields(model.network.config),
        "mean": model.mean,
        "std": model.std,
        "schedule": model.schedule and dataclasses.asdict(model.schedule),
        "sha256": model.digest(),
        "origin": model.origin,
        "assumed": model.assumed,
    }
    with files.atomic(folder) as partial, files.as_os_errors(), _checkpointer() as checkpointer:
        files.write_json(partial / DESCRIPTION, description)
        checkpointer.save(partial.absolute() / "weights", weights)


def save_assumed(model: Model, folder: Path) -> None:
    """Replace the list of guessed settings in a folder that holds this model."""
    files.write_json(folder / DESCRIPTION, files.read_json(folder / DESCRIPTION) | {"assumed": model.assumed})


def _assumed(description: dict[str, Any]) -> tuple[str, ...]:
    """The folder's guessed settings. If it does not list them, every setting that a flag can give may be a guess."""
    origin = description["origin"]
    is_foreign = "file" in origin and "training" not in origin and not is_registered(origin)
    return tuple(description.get("assumed", FAMILIES[description["architecture"]].guessable if is_foreign else ()))


def restore_model(folder: Path) -> Model:
    """Read a folder that `save_model` wrote, and check its weights against their hash."""
    description = files.read_json(folder / DESCRIPTION, FORMAT)
    try:
        family = FAMILIES[description["architecture"]]
        network = family.network(family.config(**_fields(description["config"])))
        stored = description.get("schedule")  # A score model without one uses its family's schedule.
        schedule = stored and Schedule(**_fields(stored))
        slots = variables(network)
        with _checkpointer() as checkpointer:
            empty = {path: np.empty(slot.shape, np.float32) for path, slot in slots.items()}
            for path, array in checkpointer.restore(folder.absolute() / "weights", empty).items():
                slots[path].set_value(jax.device_put(array))
    except Exception as error:  # Orbax raises bare Exceptions for unreadable arrays.
        raise InputError(
            f"The model folder {folder} is damaged ({str(error)[:120]!r}). Convert or copy it again."
        ) from error
    mean, std = _list_as_tuple(description["mean"]), _list_as_tuple(description["std"])
    model = Model(network, mean, std, description["origin"], _assumed(description), schedule=schedule)
    if model.digest() != description["sha256"]:
        raise InputError(
            f"The model folder {folder} is damaged: its weights do not match their stored hash. Convert or copy it "
            "again."
        )
    return model


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: _list_as_tuple(value) for key, value in stored.items()}


def _list_as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
