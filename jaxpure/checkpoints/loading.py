"""Reading the checkpoint that a name, a file or a folder stands for, and converting it to a model folder."""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.foreign import from_file
from jaxpure.checkpoints.hub import download, is_hub_id
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import CLASSES, MODELS
from jaxpure.checkpoints.schedule_options import with_schedule
from jaxpure.checkpoints.settings import Overrides
from jaxpure.checkpoints.store import DESCRIPTION, restore_model, save_model
from jaxpure.checkpoints.weights import read_weights
from jaxpure.errors import InputError
from jaxpure.models.adm import IDDPM_HEADS
from jaxpure.names import is_import_path
from jaxpure.storage import files

Source = str | os.PathLike[str]

_log = logging.getLogger("jaxpure")
SCORE_OVERRIDES, CLASSIFIER_OVERRIDES = ("schedule", "prediction"), ("mean", "std")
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
        values = per_channel(f"{key} among the buffers of {path}", weights.normalisation[key], len(model.mean or ()))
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
    if model.schedule and hints.keys() & SCORE_OVERRIDES:
        model = with_schedule(model, hints.pop("schedule", None), hints.pop("prediction", None))
    for key, value in hints.items():
        if key in CLASSIFIER_OVERRIDES and model.mean is not None:
            model = dataclasses.replace(model, **{key: per_channel(key, value, len(model.mean))})  # type: ignore[arg-type]
        elif vars(model.network.config).get(key) != value:
            raise InputError(f"{key} = {value} cannot be set on {source} ({model.architecture}).")
    if remark:
        _log.warning("%s: %s", path.name, remark)
    elif ema and not model.origin.get("moving_average"):
        _log.warning("%s has one set of weights, so ema is unused for it.", source)
    if path.is_file() and os.fspath(source).lower() not in MODELS and (assumed := _assumptions(model)):
        _log.warning("%s: its shapes do not tell everything; assuming %s.", path.name, ", ".join(assumed))
    return model


def per_channel(name: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    """A classifier's mean or standard deviation, checked, with one value for each channel."""
    lowest = math.ulp(0) if name == "std" else 0
    if len(values) not in (1, 3) or not all(lowest <= value <= 1 for value in values):
        raise InputError(f"The {name} is one value or three, on the [0, 1] pixel scale, not {tuple(values)}.")
    if len(values) > channels:
        raise InputError(f"The {name} of a one-channel classifier is one value, not {tuple(values)}.")
    return tuple(map(float, values)) * (channels // len(values))


def convert(source: Source, out: Path, settings: Overrides) -> Model:
    """Write the model to `out`, which must be new, empty or hold the same model."""
    occupied = InputError(f"{out} exists and does not hold this model. Choose another --out.")
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not (out / DESCRIPTION).exists()):
        raise occupied
    model = open_model(source, **settings.overrides)
    if not files.visible(out):
        save_model(model, out)
    elif restore_model(out).identity() != model.identity():
        raise occupied
    return model
