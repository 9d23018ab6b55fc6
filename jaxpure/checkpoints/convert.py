"""From a foreign checkpoint to a `Model`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxpure import files
from jaxpure.checkpoints import classifier_families as classifiers
from jaxpure.checkpoints import score_families as scores
from jaxpure.checkpoints.keys import KeyTable, fill
from jaxpure.checkpoints.reading import Tensors, read_tensors
from jaxpure.checkpoints.store import Model
from jaxpure.errors import InputError


class Family(NamedTuple):
    """A checkpoint layout: a key prefix that no later family has, its architecture reader and its key table."""

    title: str
    marker: str
    empty_model: Callable[[Tensors, Mapping[str, Any]], Model]
    table: Callable[[Any], KeyTable]


FAMILIES = {
    "ncsnpp": Family("score_sde NCSN++/DDPM++", "all_modules.", scores.ncsnpp, scores.ncsnpp_table),
    "ddpm": Family("diffusers UNet2DModel", "down_blocks.", scores.ddpm, scores.ddpm_table),
    "adm": Family("guided-diffusion ADM", "input_blocks.", scores.adm, scores.adm_table),
    "bottleneck": Family("ResNet-50", "layer1.0.conv3.", classifiers.bottleneck, classifiers.bottleneck_table),
    "swinv2": Family("transformers SwinV2", "swinv2.", classifiers.swin, classifiers.swin_table),
    "resnet": Family("CIFAR ResNet", "layer1.", classifiers.resnet, classifiers.resnet_table),
    "wideresnet": Family("WideResNet", "block1.", classifiers.wideresnet, classifiers.wideresnet_table),
}


def key_table(model: Model) -> KeyTable:
    """The PyTorch names of a model's layers."""
    if model.architecture not in FAMILIES:
        raise InputError(f"A {model.architecture} is trained by jaxpure and has no PyTorch layout.")
    return FAMILIES[model.architecture].table(model.network.config)


def from_tensors(name: str, tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """Recognise the family, build its network and fill it. `hints` give what shapes cannot tell."""
    family = next((f for f in FAMILIES.values() if any(key.startswith(f.marker) for key in tensors)), None)
    if family is None:
        titles = ", ".join(f.title for f in FAMILIES.values())
        raise InputError(f"{name} fits no known family ({titles}). Its first key is {next(iter(tensors), None)}.")
    tensors = scores.modern_diffusers_names(tensors)
    problem = f"{name} looks like a {family.title}, but"
    try:
        model = family.empty_model(tensors, hints)
        fill(model.network, key_table(model), tensors)
    except InputError as error:
        raise InputError(f"{problem}: {error}") from None
    except KeyError as error:
        raise InputError(f"{problem}: missing key {error.args[0]}.") from None
    except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
        raise InputError(f"{problem} its blocks form no supported architecture.") from error
    return dataclasses.replace(model, assumed=tuple(key for key in model.assumed if key not in hints))


def from_file(path: Path, hints: Mapping[str, Any]) -> Model:
    """Read a checkpoint, with the JSON settings that diffusers and transformers save beside the weights."""
    tensors = read_tensors(path)
    saved: dict[str, Any] = {}
    for name in ("config.json", "scheduler_config.json", "../scheduler/scheduler_config.json"):
        if {"conv_in.weight", "swinv2.layernorm.weight"} & tensors.keys() and (path.parent / name).is_file():
            saved |= files.read_json(path.parent / name)
    model = from_tensors(str(path), tensors, {**hints, "saved": saved})
    return dataclasses.replace(model, origin={"file": path.name, "file_sha256": files.sha256(path)})
