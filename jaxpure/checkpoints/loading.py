"""Loading a score model or a classifier, in two steps.

`open_source` reads what a name, a file, a folder or an import path stands for. `as_score` or `as_classifier` then
builds the network, in the precision asked for. `load_score` and `load_classifier` take both steps. A run takes them
one by one, since it also stores the identity of what was read.
"""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxpure.checkpoints.foreign import from_file
from jaxpure.checkpoints.hub import download, is_hub_id
from jaxpure.checkpoints.libraries import library_of, open_classifier
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import CLASSES, MODELS
from jaxpure.checkpoints.schedule_options import with_schedule
from jaxpure.checkpoints.settings import DEFAULT_CLASSIFIER, DEFAULT_SCORE
from jaxpure.checkpoints.store import DESCRIPTION, restore_model
from jaxpure.checkpoints.weights import read_weights
from jaxpure.errors import InputError
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened, UserFunction, import_callable, is_import_path
from jaxpure.models.adapters import Classifier, ScoreModel
from jaxpure.models.adm import IDDPM_HEADS
from jaxpure.models.tuning import tuned
from jaxpure.protocols import as_pytree, is_torch_module

if TYPE_CHECKING:
    import torch

Source = str | os.PathLike[str]

_log = logging.getLogger("jaxpure")
_OF_A_SCORE, _OF_A_CLASSIFIER = ("schedule", "prediction"), ("mean", "std")
_SAVED_FILES = [
    *(f"{folder}diffusion_pytorch_model.{suffix}" for folder in ("", "unet/") for suffix in ("safetensors", "bin")),
    "model.safetensors",
    "pytorch_model.bin",
]


def locate(source: Source) -> tuple[Path, dict[str, str]]:
    """The converted folder or the file of weights that `source` stands for, and where a download came from."""
    name, path = os.fspath(source).lower(), Path(source).expanduser()
    if name in MODELS:
        path, origin = MODELS[name].locate()
        return path, origin | ({"classes": CLASSES[name]} if name in CLASSES else {})
    if is_hub_id(os.fspath(source)):
        folder, origin = download(os.fspath(source))
        return locate(folder)[0], origin
    if path.is_file() or (path / DESCRIPTION).is_file():
        return path, {}
    if (path / "model" / DESCRIPTION).is_file():
        return path / "model", {}
    if (path / "training.json").is_file():
        raise InputError(f"The training in {path} is not finished. Its own command goes on with it.")
    if not path.is_dir():
        if is_import_path(os.fspath(source)):
            raise InputError(f"{source} names code, and only a checkpoint will do here.")
        raise InputError(f"{source} is no file, folder or registered model ({', '.join(MODELS)}).")
    for file in _SAVED_FILES:
        if (path / file).is_file():
            return path / file, {}
    raise InputError(
        f"{path} is neither a converted model (no {DESCRIPTION}) nor a diffusers, timm or transformers folder."
    )


def _read_file(path: Path, hints: dict[str, Any], ema: bool | None) -> tuple[Model, str | None]:
    """The model, with the normalisation of its buffers if it has some, and a remark on the weights taken."""
    weights = read_weights(path, ema)
    model = from_file(path, weights, weights.normalisation | hints)
    if weights.normalisation and model.mean is None:
        raise InputError(f"{path} has a mean and a deviation among its buffers, which no score model's family has.")
    for key in weights.normalisation.keys() - hints.keys():
        values = _per_channel(f"{key} among the buffers of {path}", weights.normalisation[key], len(model.mean or ()))
        model = dataclasses.replace(model, **{key: values})  # type: ignore[arg-type]
    return model, weights.remark


def _assumptions(model: Model) -> list[str]:
    known = vars(model.network.config) | {"mean": model.mean, "std": model.std, "heads": IDDPM_HEADS}
    if model.schedule:
        known["schedule"] = model.schedule.in_words()
    return [f"{key} = {known[key]}" for key in model.assumed]


def open_model(source: Source, *, ema: bool | None = None, **overrides: Any) -> Model:
    """The float32 model at `source`. Each override that is not None replaces a family's default."""
    hints = {key: value for key, value in overrides.items() if value is not None}
    path, origin = locate(source)
    model, remark = (restore_model(path), None) if path.is_dir() else _read_file(path, hints, ema)
    model = dataclasses.replace(model, origin=model.origin | origin, source=os.fspath(source))
    if model.schedule and hints.keys() & _OF_A_SCORE:
        model = with_schedule(model, hints.pop("schedule", None), hints.pop("prediction", None))
    for key, value in hints.items():
        if key in _OF_A_CLASSIFIER and model.mean is not None:
            model = dataclasses.replace(model, **{key: _per_channel(key, value, len(model.mean))})  # type: ignore[arg-type]
        elif vars(model.network.config).get(key) != value:
            raise InputError(f"{key} = {value} cannot be set on {source} ({model.architecture}).")
    if remark:
        _log.warning("%s: %s", path.name, remark)
    elif ema and not model.origin.get("moving_average"):
        _log.warning("%s has one set of weights, so ema is unused for it.", source)
    if path.is_file() and os.fspath(source).lower() not in MODELS and (assumed := _assumptions(model)):
        _log.warning("%s: its shapes do not tell everything; assuming %s.", path.name, ", ".join(assumed))
    return model


def _torch_model(name: str, module: Any, in_torch: bool, overrides: Mapping[str, Any], **own: Any) -> TorchModel:
    """The overrides that are given replace what is its `own`."""
    given = {key: overrides[key] for key in ("mean", "std", "image_size") if overrides.get(key) is not None}
    given |= {key: _per_channel(key, given[key], len(given[key])) for key in given.keys() & {"mean", "std"}}
    return TorchModel.of(name, module, in_torch, **own | given)


def _from_library(name: str, folder: Path, origin: dict[str, Any], in_torch: bool, overrides: Any) -> TorchModel:
    own = vars(open_classifier(name, folder))
    origin = origin | {"library": library_of(folder), "classes": own.pop("classes")}
    return _torch_model(name, own.pop("module"), in_torch, overrides, origin=origin, **own)


def open_code(name: str, found: Any, in_torch: bool, **overrides: Any) -> UserFunction | TorchModel:
    """The user's own function or PyTorch module, which messages call by that name."""
    for key in _OF_A_SCORE:
        if overrides.get(key) is not None:
            raise InputError(f"{name} is your own code, which must return the score itself. Leave out --{key}.")
    if is_torch_module(found):
        return _torch_model(name, found, in_torch, overrides)
    if given := [key for key in _OF_A_CLASSIFIER if overrides.get(key) is not None]:
        _log.warning("%s normalises its own input, so this is unused: %s.", name, ", ".join(given))
    return UserFunction(name, as_pytree(found))


def open_source(source: "Source | torch.nn.Module", *, in_torch: bool = False, **overrides: Any) -> Opened:
    """A model as `open_model` reads it, the user's own code, or a classifier that timm or transformers builds."""
    if is_torch_module(source):
        return open_code(type(source).__name__, source, in_torch, **overrides)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A model is a name, a path or a torch.nn.Module, not a {type(source).__name__}.")
    name, folder = os.fspath(source), Path(source).expanduser()
    if is_import_path(name) and not os.path.exists(name):
        return open_code(name, import_callable(name), in_torch, **overrides)
    if is_hub_id(name):
        folder, origin = download(name)
        if library_of(folder):
            return _from_library(name, folder, origin, in_torch, overrides)
    try:
        return open_model(source, **overrides)
    except InputError:
        # Our own families come first: they need no PyTorch.
        if name.lower() in MODELS or not folder.is_dir() or not library_of(folder):
            raise
    return _from_library(name, folder, {}, in_torch, overrides)


def open_named(role: Literal["score", "classifier"], settings: Any) -> Opened:
    """The model that a command's settings name, under those of its flags that concern that role."""
    flags = ("image_size", "ema", "in_torch", *(_OF_A_CLASSIFIER if role == "classifier" else _OF_A_SCORE))
    return open_source(getattr(settings, role), **{flag: getattr(settings, flag) for flag in flags})


def _per_channel(name: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    lowest = math.ulp(0) if name == "std" else 0
    if len(values) not in (1, 3) or not all(lowest <= value <= 1 for value in values):
        raise InputError(f"The {name} is one value or three, on the [0, 1] pixel scale, not {tuple(values)}.")
    if len(values) > channels:
        raise InputError(f"The {name} of a one-channel classifier is one value, not {tuple(values)}.")
    return tuple(map(float, values)) * (channels // len(values))


def as_score(model: Opened, precision: str, kernels: Sequence[str] | None = None) -> ScoreModel:
    """The model as `score(x, s)`, if it is one."""
    if isinstance(model, TorchModel) and "library" in model.origin:
        raise InputError(f"{model.source} is a classifier ({model.origin['library']}), not a score model.")
    if not isinstance(model, Model):
        return model.build("score", precision, kernels)
    if model.role != "score model":
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a score model.")
    return ScoreModel(tuned(model.network, precision, kernels), model.schedule)


def as_classifier(model: Opened, precision: str = "float32", kernels: Sequence[str] | None = None) -> Classifier:
    """The model as `logits(x)`, if it is one."""
    if not isinstance(model, Model):
        return model.build("classifier", precision, kernels)
    if model.mean is None or model.std is None:
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a classifier.")
    return Classifier(tuned(model.network, precision, kernels), model.mean, model.std)


def load_score(
    source: "Source | torch.nn.Module" = DEFAULT_SCORE,
    *,
    precision: str = "float32",
    image_size: int | None = None,
    ema: bool | None = None,
    in_torch: bool = False,
    schedule: str | None = None,
    prediction: str | None = None,
) -> ScoreModel:
    """Return `score(x, s)` = ∇ log p_s(x), for NHWC states x on the [-1, 1] scale and a scalar s in (0, 1].

    `source` is a registered name, a checkpoint's file, a diffusers folder or hub id, or a converted folder.
    `precision` is the network's: "float32" (true float32, never TF32), "bfloat16" or "float16"; inputs and
    outputs stay float32. The result is a pytree: pass it to `jax.jit` as an argument. A source of the form
    "package.module:name" gives that function as it is. `ema` says whether to take the moving average of a file that
    has one beside its weights; by default only score_sde's is taken.

    s is on the linear VP schedule for every model: one that was trained on another is asked at its own time with the
    same ratio of noise to signal. `schedule`, such as "cosine:steps=4000" or "sub-vp", and `prediction` ("noise", "v"
    or "x0") say how it was trained, where that is not as its family or its scheduler has it.

    `source` may also be, or name, a `torch.nn.Module` whose `module(x, s)` returns the score for NCHW states. It is
    translated to JAX at the first call with each image size, and compared with the module. With `in_torch` it stays
    in PyTorch and is called back, which is slower and has no forward-mode derivative.
    """
    overrides = {"image_size": image_size, "ema": ema, "schedule": schedule, "prediction": prediction}
    return as_score(open_source(source, in_torch=in_torch, **overrides), precision)


def load_classifier(
    source: "Source | torch.nn.Module" = DEFAULT_CLASSIFIER,
    *,
    precision: str = "float32",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    ema: bool | None = None,
    in_torch: bool = False,
) -> Classifier:
    """Return `logits(x)` for NHWC images in [0, 1]; (x - mean) / std is applied inside.

    `source`, `precision`, `ema` and `in_torch` are as for `load_score`, and a hub id is one of timm or transformers.
    `mean` and `std` default to those among the checkpoint's buffers or in a folder, and else to those of its family.
    A `torch.nn.Module` gets NCHW images in [0, 1], unless they are given.

    >>> import jaxpure, jax.numpy as jnp, torch
    >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 10, 8), torch.nn.Flatten())
    >>> jaxpure.load_classifier(module)(jnp.zeros((2, 8, 8, 3))).shape
    (2, 10)
    """
    return as_classifier(open_source(source, mean=mean, std=std, ema=ema, in_torch=in_torch), precision)
