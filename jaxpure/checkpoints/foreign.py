"""From a foreign checkpoint to a `Model`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.diffusers_unet import modern_diffusers_names
from jaxpure.checkpoints.families import FAMILIES, CheckpointFormat, checkpoint_formats
from jaxpure.checkpoints.keys import KeyTable, fill
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.checkpoints.schedulers import scheduler_beside
from jaxpure.checkpoints.weights import Weights
from jaxpure.errors import InputError
from jaxpure.storage import files


def key_table(model: Model) -> KeyTable:
    """The PyTorch names of a model's layers."""
    checkpoints = FAMILIES[model.architecture].checkpoints
    if checkpoints is None:
        raise InputError(f"A {model.architecture} is trained by jaxpure and has no PyTorch layout.")
    return checkpoints.table(model.network.config)


def _recognise(name: str, tensors: Tensors) -> CheckpointFormat:
    known = checkpoint_formats()
    for checkpoints in known:
        if any(key.startswith(checkpoints.marker) and checkpoints.sign in key for key in tensors):
            return checkpoints
    titles = ", ".join(checkpoints.title for checkpoints in known)
    raise InputError(f"{name} fits no known family ({titles}). Its first key is {next(iter(tensors), None)}.")


def from_tensors(name: str, tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """Recognise the family, build its network and fill it. `hints` give what the shapes do not determine."""
    family = _recognise(name, tensors)
    tensors = modern_diffusers_names(tensors)
    problem = f"{name} looks like a {family.title}, but"
    try:
        model = family.empty_model(tensors, hints)
        fill(model.network, family.table(model.network.config), tensors)
    except InputError as error:
        raise InputError(f"{problem}: {error}") from None
    except KeyError as error:
        raise InputError(f"{problem}: missing key {error.args[0]}.") from None
    except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
        raise InputError(f"{problem} its blocks form no supported architecture.") from error
    return dataclasses.replace(model, assumed=tuple(key for key in model.assumed if key not in hints))


def from_file(path: Path, weights: Weights, hints: Mapping[str, Any]) -> Model:
    """The model of a file's weights, with the JSON settings that diffusers and transformers save beside them."""
    saved: dict[str, Any] = {}
    config = path.parent / "config.json"
    if {"conv_in.weight", "swinv2.layernorm.weight"} & weights.tensors.keys() and config.is_file():
        saved = files.read_json(config)
    schedule = scheduler_beside(path) if "conv_in.weight" in weights.tensors else None
    model = from_tensors(str(path), weights.tensors, {**hints, "saved": saved})
    if schedule:
        assumed = tuple(key for key in model.assumed if key != "schedule")
        model = dataclasses.replace(model, schedule=schedule, assumed=assumed)
    origin: dict[str, Any] = {"file": path.name, "file_sha256": files.sha256(path)}
    if weights.is_average:
        origin["moving_average"] = True
    names = saved.get("id2label")
    if isinstance(names, dict) and names.keys() == set(map(str, range(getattr(model.network.config, "classes", -1)))):
        origin["classes"] = [str(names[str(label)]) for label in range(len(names))]
    return dataclasses.replace(model, origin=origin)
