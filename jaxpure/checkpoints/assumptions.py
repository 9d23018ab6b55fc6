"""Describing the settings that were guessed when a model was loaded, and warning about them."""

import logging
from pathlib import Path

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import DESCRIPTION

_log = logging.getLogger("jaxpure")


def describe_assumptions(model: Model) -> str:
    """The guessed settings with their values, as in "image_size = 32, head_width = 64", or "" if there are none."""
    values = vars(model.network.config) | {"mean": model.mean, "std": model.std}
    names = list(model.assumed)
    if model.schedule:
        values |= {"schedule": model.schedule, "prediction": model.schedule.prediction}
        values.setdefault("heads", 1)
        if {"schedule", "prediction"} <= set(names):
            values["schedule"] = model.schedule.in_words()
            names.remove("prediction")
    names = ["head_width" if name == "heads" and values.get("head_width") else name for name in names]
    return ", ".join(f"{name} = {values[name]}" for name in names)


def assumptions_message(model: Model, name: str) -> str:
    """A sentence on the guessed settings of the model, which is called `name` in it."""
    assumed = describe_assumptions(model)
    return f"{name}: some settings cannot be inferred from the checkpoint, so jaxpure assumes {assumed}."


def warn_of_assumptions(model: object) -> None:
    """Warn about a checkpoint's guessed settings. For a model folder, the warning was given during conversion."""
    if isinstance(model, Model) and model.assumed and not (Path(model.source).expanduser() / DESCRIPTION).is_file():
        _log.warning("%s", assumptions_message(model, model.origin.get("file", model.source)))
