"""Building a `Model` from a checkpoint that another library wrote."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxpure.checkpoints.diffusers_config import read_unet_config
from jaxpure.checkpoints.diffusers_unet import DIFFUSERS_MARKER, modern_diffusers_names
from jaxpure.checkpoints.families import FAMILIES, CheckpointFormat, Family, checkpoint_formats
from jaxpure.checkpoints.keys import KeyTable, fill
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.normalisation import with_statistic
from jaxpure.checkpoints.pipelines import UNET_WEIGHTS, average_beside, is_averaged_unet
from jaxpure.checkpoints.reading import Tensors
from jaxpure.checkpoints.saved_classifiers import class_origin, saved_classifier
from jaxpure.checkpoints.schedulers import scheduler_beside
from jaxpure.checkpoints.weights import Weights, read_weights
from jaxpure.errors import InputError
from jaxpure.storage import files

_AS_A_MODULE = (
    "To use a classifier with another architecture, give it as a PyTorch module: --classifier my_models.py:load, "
    "where load() returns the torch.nn.Module with its weights loaded."
)


def key_table(model: Model) -> KeyTable:
    """The PyTorch names of a model's layers."""
    checkpoints = FAMILIES[model.architecture].checkpoints
    if checkpoints is None:
        raise InputError(
            f"The architecture {model.architecture} exists only in jaxpure, so it does not have a PyTorch layout."
        )
    return checkpoints.table(model.network.config)


def reconfigured(model: Model, **fields: Any) -> Model:
    """The model with new values for configuration fields that change no tensor's shape.

    The weights are reordered as if the checkpoint had been read with these values.
    """
    config = dataclasses.replace(model.network.config, **fields)
    if config == model.network.config:
        return model
    other = dataclasses.replace(model, network=type(model.network)(config))
    for old, new in zip(*(key_table(each).entries(each.network) for each in (model, other)), strict=True):
        is_in_order = (old.heads, old.qkv_order) == (new.heads, new.qkv_order)
        new.variable.set_value(old.variable.get_value() if is_in_order else jnp.asarray(new.gather(old.scatter())))
    return other


def _recognise(name: str, tensors: Tensors) -> tuple[Family, CheckpointFormat]:
    for family in FAMILIES.values():
        for layout in family.formats:
            if any(key.startswith(layout.marker) and layout.sign in key for key in tensors):
                return family, layout
    titles = ", ".join(layout.title for layout in checkpoint_formats())
    first = next(iter(tensors), None)
    raise InputError(
        f"{name} does not match any supported family of networks ({titles}). Its first key is {first}. {_AS_A_MODULE}"
    )


def from_tensors(name: str, tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """Recognise the family, build its network and fill it. `hints` give what the shapes do not determine."""
    family, layout = _recognise(name, tensors)
    tensors = modern_diffusers_names(tensors)
    problem = f"{name} looks like a {layout.title}, but cannot be loaded"
    advice = f" {_AS_A_MODULE}" if hasattr(family.config, "classes") else ""
    try:
        model = layout.empty_model(tensors, hints)
        fill(model.network, layout.table(model.network.config), tensors)
    except InputError as error:
        raise InputError(f"{problem}: {error}{advice}") from None
    except KeyError as error:
        raise InputError(f"{problem}: missing key {error.args[0]}.{advice}") from None
    except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
        raise InputError(f"{problem}: its blocks do not form a supported architecture.{advice}") from error
    return model.with_known(*hints)


def _diffusers_model(path: Path, weights: Weights, hints: Mapping[str, Any]) -> Model:
    """A U-Net with the configuration and the scheduler that diffusers saves around it."""
    saved, schedule = read_unet_config(path), scheduler_beside(path)
    model = from_tensors(str(path), weights.tensors, {**hints, "saved": saved})
    return model.with_known("schedule", "prediction", schedule=schedule) if schedule else model


def _other_model(path: Path, weights: Weights, hints: Mapping[str, Any]) -> Model:
    """Any other network. The `hints` override the file's buffers, which override a library folder's configuration."""
    config, stated, names, cropping = saved_classifier(path, weights.tensors) or ({}, {}, None, None)
    model = from_tensors(str(path), weights.tensors, {**stated, **weights.normalisation, **hints, "saved": config})
    if model.mean is None:
        return model
    for key in ("mean", "std"):
        if key in weights.normalisation and key not in hints:
            model = with_statistic(model, key, weights.normalisation[key], f" among the buffers of {path}")
        elif key in stated and key not in hints:
            model = with_statistic(model, key, stated[key], f" in the configuration of {path}")
    origin = class_origin(names, model.network.config.classes) | ({"cropping": cropping} if cropping else {})
    return dataclasses.replace(model, origin=origin)


def from_file(path: Path, hints: Mapping[str, Any], ema: bool | None = None) -> tuple[Model, str | None]:
    """Return the model in a file, and a remark on which weights were loaded if the file has several sets."""
    # A folder's configuration can show that the model is unsupported before its weights are read.
    saved_classifier(path)
    if path.name in UNET_WEIGHTS:
        read_unet_config(path)
    weights = read_weights(path, ema)
    is_diffusers = any(key.startswith(DIFFUSERS_MARKER) for key in weights.tensors)
    model = (_diffusers_model if is_diffusers else _other_model)(path, weights, hints)
    if weights.normalisation and model.mean is None:
        raise InputError(
            f"{path} is a score model with a mean and a standard deviation among its buffers, but no supported score "
            "model normalises its input."
        )
    origin: dict[str, Any] = {"file": path.name, "file_sha256": files.sha256(path)}
    remark = weights.remark
    if weights.is_average or is_averaged_unet(path):
        origin["moving_average"] = True
        remark = remark or "jaxpure loaded the moving average of the weights, unet_ema."
    elif average_beside(path):
        remark = (
            "jaxpure loaded the weights in unet. The folder also holds their moving average, unet_ema. Give --ema or "
            "ema=True to load that instead."
        )
    return dataclasses.replace(model, origin=origin | model.origin), remark
