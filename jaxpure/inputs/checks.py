"""Checking a job's models against its images, before any work."""

import functools
from typing import Any

from jaxpure.checkpoints.model import Model
from jaxpure.contracts.channels import GREY, channels_needed, repeat_grey_channels, shape_taken, usual_channels
from jaxpure.contracts.outputs import Shape, check_function, check_outputs
from jaxpure.data.dataset import Dataset
from jaxpure.devices.stored_programs import remembered
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened
from jaxpure.models.adapters import Classifier
from jaxpure.models.random_classifier import RandomClassifier
from jaxpure.protocols import Logits, Role, Score, Sides, other_size
from jaxpure.pytorch.adapters import TorchClassifier


def _is_size_guessed(model: Opened) -> bool:
    return "image_size" in model.assumed if isinstance(model, Model) else isinstance(model, TorchModel)


def check_size(model: Opened, built: object, sides: Sides, images: str) -> None:
    """Refuse images of a size at which the model was not trained. `images` is their name in the message."""
    if size := other_size(built, sides):
        hint = " If the model was trained at the images' size, give --image-size." if _is_size_guessed(model) else ""
        raise InputError(f"{images} has {sides[1]}x{sides[0]} images, but {model.source} expects {size}x{size}.{hint}")


def size_to_scale_to(model: Opened, built: object, data: Dataset) -> int | None:
    """Return the model's size if it differs from the images' size, and warn that they are scaled. Otherwise None."""
    if size := other_size(built, data.sides):
        (height, width), hint = data.sides, " If the model was trained at the images' own size, give --image-size."
        text = f"The {width}x{height} images are scaled to {size}x{size} for {model.source}."
        warn_of_input(text + hint * _is_size_guessed(model))
    return size


def _checked_output(model: Opened, built: Any, role: Role, shape: Shape) -> Shape:
    """The shape of one image's output. Built-in networks are traced at most once, since tracing takes seconds."""
    if not isinstance(model, Model):
        return check_function(model.source, built, role, shape)
    check = functools.partial(check_function, model.source, built, role, shape, batch=1)
    return remembered(("output shape", role, shape), (built,), check)


def check_score(model: Opened, score: Score, shape: Shape) -> int:
    """Refuse a score whose output is not shaped like its input, and return the number of channels in its states."""
    if shape[2] == GREY:  # A purifier repeats grey images for a colour score.
        shape = (*shape[:2], channels_needed(model.source, score, "score", shape[:2]) or GREY)
    return _checked_output(model, score, "score", shape)[2]


def finish_classifier(model: Opened, logits: Logits, shape: Shape) -> tuple[Logits, int]:
    """Check the classifier and adapt it to images of that shape. Return it with its number of classes."""
    if isinstance(logits, RandomClassifier) and isinstance(module := logits.logits, TorchClassifier):
        logits = logits if module.is_random(shape_taken(model.source, logits, "classifier", shape)) else module
    logits = repeat_grey_channels(model.source, logits, "classifier", shape)
    return logits, _checked_output(model, logits, "classifier", shape)[0]


def count_classes(model: Opened, logits: Logits, sides: Sides) -> int:
    """Return the number of logits that a classifier gives for an image of that height and width."""
    if isinstance(logits, Classifier):
        return logits.classes
    return check_outputs(model.source, logits, "classifier", (*sides, usual_channels(logits, "classifier", sides)))[0]


def check_labels(model: Opened, classes: int, data: Dataset, *, is_whole_source: bool) -> None:
    """Refuse labels beyond the classifier's classes, and a whole source that uses far fewer classes than it has."""
    top = int(data.require_labels().max())
    # With ten images per class to draw from, labels that all miss the upper half are of another data set.
    misses_upper_half = is_whole_source and len(data) >= 10 * classes and 2 * (top + 1) < classes
    if top >= classes or misses_upper_half:
        hint = " If the labels count from 1, give --first-label 1." if top == classes else ""
        if hint and data.class_folders:
            hint += (
                " If the classifier was trained with torchvision's numbering of these folders, give --class-order "
                "torchvision."
            )
        hint = hint or " Check that the classifier was trained on this data set."
        raise InputError(f"{data.name} has labels up to {top}, but {model.source} has {classes} classes.{hint}")
