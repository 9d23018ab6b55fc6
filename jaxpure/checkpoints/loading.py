"""Reading the checkpoint that a name, a file or a folder refers to, and converting it to a model folder."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.activity import doing
from jaxpure.checkpoints.assumptions import warn_of_assumptions
from jaxpure.checkpoints.attention_options import refuse_heads_with_width, with_attention
from jaxpure.checkpoints.foreign import from_file, reconfigured
from jaxpure.checkpoints.hub import download, is_hub_id
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.normalisation import per_channel, with_statistic
from jaxpure.checkpoints.pipelines import AVERAGED_UNET, UNET, UNET_WEIGHTS, average_beside, refuse_latent
from jaxpure.checkpoints.registry import CLASSES, MODELS, is_registered
from jaxpure.checkpoints.saved_classifiers import LIBRARY_WEIGHTS
from jaxpure.checkpoints.schedule_options import parse_schedule, refuse_fixed_prediction, with_schedule
from jaxpure.checkpoints.settings import PREDICTIONS, Overrides
from jaxpure.checkpoints.store import DESCRIPTION, restore_model, save_assumed, save_model
from jaxpure.contracts.channels import COLOUR
from jaxpure.errors import InputError, choose
from jaxpure.input_warnings import warn_of_input
from jaxpure.names import is_import_path
from jaxpure.storage import files

Source = str | os.PathLike[str]

_log = logging.getLogger("jaxpure")
SCORE_OVERRIDES = ("schedule", "prediction", "attention_order", "heads", "head_width")
CLASSIFIER_OVERRIDES = ("mean", "std")
_SAVED_FILES = [*(f"{part}/{name}" for part in (".", UNET, AVERAGED_UNET) for name in UNET_WEIGHTS), *LIBRARY_WEIGHTS]


def locate(source: Source, ema: bool | None = None) -> tuple[Path, dict[str, str]]:
    """Return the model folder or the file of weights that `source` refers to, and the origin of any download.

    With `ema`, the `unet` of a diffusers training is replaced by the `unet_ema` beside it.
    """
    path, origin = _locate(source)
    return (average_beside(path) or path) if ema else path, origin


def _locate(source: Source) -> tuple[Path, dict[str, str]]:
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
        raise InputError(f"The training in {path} is not finished. Run the same training command again to resume it.")
    if not path.is_dir():
        if is_import_path(os.fspath(source)):
            raise InputError(
                f"{source} refers to Python code, but a checkpoint (a file, a folder or a model name) is needed here."
            )
        raise InputError(f"{source} is not a file, a folder or the name of a built-in model ({', '.join(MODELS)}).")
    refuse_latent(path, path)
    for file in _SAVED_FILES:
        if (path / file).is_file():
            return path / file, {}
    raise InputError(
        f"{path} is neither a converted model (it does not contain {DESCRIPTION}) nor a diffusers, timm or "
        "transformers folder with a file of weights."
    )


def check_overrides(overrides: Mapping[str, Any]) -> None:
    """Raise an `InputError` for settings that are invalid for every model, before any model is loaded."""
    for key in CLASSIFIER_OVERRIDES:
        if overrides.get(key) is not None:
            per_channel(key, overrides[key], COLOUR)
    refuse_heads_with_width(overrides.get("heads"), overrides.get("head_width"))
    if overrides.get("schedule") is not None:
        prediction = choose("prediction", overrides.get("prediction") or "noise", PREDICTIONS)
        refuse_fixed_prediction(parse_schedule(overrides["schedule"]), prediction)


def refuse_missing(source: str) -> None:
    """Raise an `InputError` if `source` does not refer to a checkpoint. Sources that need a download are skipped."""
    if source.lower() not in MODELS and not is_hub_id(source):
        locate(source)


def _with_overrides(model: Model, overrides: Mapping[str, Any]) -> Model:
    """The model with the given settings. A setting that cannot be changed on this model raises an `InputError`."""
    rest = dict(overrides)
    if model.schedule:
        schedule, prediction, order, heads, head_width = (rest.pop(key, None) for key in SCORE_OVERRIDES)
        if schedule is not None or prediction is not None:
            model = with_schedule(model, schedule, prediction)
        model = with_attention(model, order, heads, head_width)
    for key, value in rest.items():
        if key in CLASSIFIER_OVERRIDES and model.mean is not None:
            model = with_statistic(model, key, value)
        # A folder keeps the levels with attention, which in a Flax checkpoint follow from the image size.
        elif key in model.assumed and (key != "image_size" or "attention_levels" not in model.assumed):
            model = reconfigured(model, **{key: value})
        elif vars(model.network.config).get(key) != value:
            raise InputError(
                f"{key} = {value} cannot be set on {model.source} ({model.architecture}), because this setting is "
                "fixed for that model or does not apply to it. Leave it out."
            )
    return model.with_known(*rest)


def read_model(source: Source, *, ema: bool | None = None, **overrides: Any) -> Model:
    """The float32 model at `source`. Each override that is not None replaces a family's default.

    The guessed settings are listed in the model's `assumed`, so that the caller can test them or warn about them.
    """
    hints = {key: value for key, value in overrides.items() if value is not None}
    check_overrides(hints)
    path, origin = locate(source, ema)
    model, remark = (restore_model(path), None) if path.is_dir() else from_file(path, hints, ema)
    assumed = () if is_registered(origin) else model.assumed
    model = dataclasses.replace(model, origin=model.origin | origin, assumed=assumed, source=os.fspath(source))
    stated = tuple("heads" if key == "head_width" else key for key in hints)
    model = dataclasses.replace(_with_overrides(model, hints), stated=stated)
    if remark and model.origin.get("moving_average"):
        _log.info("%s: %s", path.name, remark)
    elif remark:
        warn_of_input(f"{path.name}: {remark}")
    elif ema and not model.origin.get("moving_average"):
        warn_of_input(f"{source} has only one set of weights and no moving average, so ema has no effect on it.")
    return model


def open_model(source: Source, *, ema: bool | None = None, **overrides: Any) -> Model:
    """Read a model as `read_model` does, and warn about the settings that were guessed."""
    model = read_model(source, ema=ema, **overrides)
    warn_of_assumptions(model)
    return model


@doing("Converting the model")
def convert(source: Source, out: Path, settings: Overrides) -> Model:
    """Write the model to `out`, which must be new, empty or hold the same model."""
    occupied = InputError(f"{out} already exists and does not contain this model. Choose another --out.")
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not (out / DESCRIPTION).exists()):
        raise occupied
    model = open_model(source, **settings.overrides)
    if not files.visible(out):
        save_model(model, out)
    elif (stored := restore_model(out)).identity() != model.identity():
        raise occupied
    elif (settled := stored.with_known(*set(stored.assumed) - set(model.assumed))).assumed != stored.assumed:
        save_assumed(settled, out)
    return model
