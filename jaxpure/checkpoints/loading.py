"""Loading a score model or a classifier, in two steps.

`open_source` reads what a name, a file, a folder or an import path stands for. `as_score` or `as_classifier` then
builds the network, in the precision asked for. `load_score` and `load_classifier` take both steps. A run takes them
one by one, since it also stores the identity of what was read.
"""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.foreign import from_file
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import CLASSES, MODELS
from jaxpure.checkpoints.schedulers import SCHEDULE
from jaxpure.checkpoints.settings import DEFAULT_CLASSIFIER, DEFAULT_SCORE
from jaxpure.checkpoints.store import DESCRIPTION, restore_model
from jaxpure.checkpoints.user_functions import UserFunction, is_import_path
from jaxpure.checkpoints.weights import read_weights
from jaxpure.errors import InputError
from jaxpure.models.adapters import Classifier, ScoreModel
from jaxpure.models.tuning import tuned

Source = str | os.PathLike[str]

_log = logging.getLogger("jaxpure")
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
    if path.is_file() or (path / DESCRIPTION).is_file():
        return path, {}
    if (path / "model" / DESCRIPTION).is_file():
        return path / "model", {}
    if (path / "training.json").is_file():
        raise InputError(f"The training in {path} is not finished. Its own command goes on with it.")
    if not path.is_dir():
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
        values = _per_channel(f"{key} among the buffers of {path}", weights.normalisation[key])
        model = dataclasses.replace(model, **{key: values})  # type: ignore[arg-type]
    return model, weights.remark


def _assumptions(model: Model) -> list[str]:
    known = vars(model.network.config) | {"mean": model.mean, "std": model.std}
    follows_schedule = model.role == "score model" and not known.get("fourier")
    return [f"{key} = {known[key]}" for key in model.assumed] + [f"schedule = {SCHEDULE}"] * follows_schedule


def open_model(source: Source, *, ema: bool | None = None, **overrides: Any) -> Model:
    """The float32 model at `source`. Each override that is not None replaces a family's default."""
    hints = {key: value for key, value in overrides.items() if value is not None}
    path, origin = locate(source)
    model, remark = (restore_model(path), None) if path.is_dir() else _read_file(path, hints, ema)
    for key, value in hints.items():
        if key in ("mean", "std") and model.mean is not None:
            model = dataclasses.replace(model, **{key: _per_channel(key, value)})  # type: ignore[arg-type]
        elif vars(model.network.config).get(key) != value:
            raise InputError(f"{key} = {value} cannot be set on {source}, a {model.architecture} model.")
    if remark:
        _log.warning("%s: %s", path.name, remark)
    elif ema and not model.origin.get("moving_average"):
        _log.warning("%s has one set of weights, so ema is unused for it.", source)
    if path.is_file() and os.fspath(source).lower() not in MODELS and (assumed := _assumptions(model)):
        _log.warning("%s: its shapes do not tell everything; assuming %s.", path.name, ", ".join(assumed))
    return dataclasses.replace(model, origin=model.origin | origin, source=os.fspath(source))


def open_source(source: Source, **overrides: Any) -> Model | UserFunction:
    """A model as `open_model` reads it, or the user's function at "package.module:name"."""
    name = os.fspath(source)
    if is_import_path(name) and not os.path.exists(name):
        if given := [key for key in ("mean", "std") if overrides.get(key) is not None]:
            _log.warning("%s normalises its own input, so this is unused: %s.", name, ", ".join(given))
        return UserFunction.imported(name)
    return open_model(source, **overrides)


def _per_channel(name: str, values: Sequence[float]) -> tuple[float, ...]:
    lowest = math.ulp(0) if name == "std" else 0
    if len(values) not in (1, 3) or not all(lowest <= value <= 1 for value in values):
        raise InputError(f"The {name} is one value or three, on the [0, 1] pixel scale, not {tuple(values)}.")
    return tuple(map(float, values)) * (3 // len(values))


def as_score(model: Model | UserFunction, precision: str, kernels: Sequence[str] | None = None) -> ScoreModel:
    """The model as `score(x, s)`, if it is one."""
    if isinstance(model, UserFunction):
        return model.function
    if model.role != "score model":
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a score model.")
    if getattr(model.network.config, "fourier", False):
        raise InputError(f"{model.source} is a variance-exploding (VE) model, and the samplers follow the VP schedule.")
    return ScoreModel(tuned(model.network, precision, kernels))


def as_classifier(
    model: Model | UserFunction, precision: str = "float32", kernels: Sequence[str] | None = None
) -> Classifier:
    """The model as `logits(x)`, if it is one."""
    if isinstance(model, UserFunction):
        return model.function
    if model.mean is None or model.std is None:
        raise InputError(f"{model.source} is a {model.role} ({model.architecture}), not a classifier.")
    return Classifier(tuned(model.network, precision, kernels), model.mean, model.std)


def load_score(
    source: Source = DEFAULT_SCORE,
    *,
    precision: str = "float32",
    image_size: int | None = None,
    ema: bool | None = None,
) -> ScoreModel:
    """Return `score(x, s)` = ∇ log p_s(x), for NHWC states x on the [-1, 1] scale and a scalar s in (0, 1].

    `source` is a registered name, a PyTorch or safetensors file, a diffusers folder or a converted folder.
    `precision` is the network's: "float32" (true float32, never TF32), "bfloat16" or "float16"; inputs and
    outputs stay float32. The result is a pytree: pass it to `jax.jit` as an argument. A source of the form
    "package.module:name" gives that function as it is. `ema` says whether to take the moving average of a file that
    has one beside its weights; by default only score_sde's is taken.
    """
    return as_score(open_source(source, image_size=image_size, ema=ema), precision)


def load_classifier(
    source: Source = DEFAULT_CLASSIFIER,
    *,
    precision: str = "float32",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    ema: bool | None = None,
) -> Classifier:
    """Return `logits(x)` for NHWC images in [0, 1]; (x - mean) / std is applied inside.

    `source`, `precision` and `ema` are as for `load_score`. `mean` and `std` default to those among the
    checkpoint's buffers or in a converted folder, and else to those of its family.
    """
    return as_classifier(open_source(source, mean=mean, std=std, ema=ema), precision)
