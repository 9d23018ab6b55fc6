"""Checking a job's models against its images, before any work."""

from typing import Any

from jaxpure.checkpoints.model import Model
from jaxpure.contracts.channels import GREY, channels_needed, repeat_grey_channels
from jaxpure.contracts.outputs import Shape, check_function
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened
from jaxpure.protocols import HasImageSize, Logits, Role, Score


def check_size(model: Opened, built: object, size: int, images: str) -> None:
    """Refuse images of another size than the model was trained at. `images` is what the message calls them."""
    if isinstance(built, HasImageSize) and built.image_size not in (None, size):
        size_is_assumed = "image_size" in model.assumed if isinstance(model, Model) else isinstance(model, TorchModel)
        hint = " If it was trained at that size, give --image-size." if size_is_assumed else ""
        raise InputError(
            f"{images} has {size}x{size} images, but {model.source} takes {built.image_size}x{built.image_size}.{hint}"
        )


def _checked_output(model: Opened, built: Any, role: Role, shape: Shape) -> Shape:
    """The shape of one image's output. Our own networks are traced only once, since that takes seconds."""
    return check_function(model.source, built, role, shape, batch=1 if isinstance(model, Model) else 0)


def check_score(model: Opened, score: Score, shape: Shape) -> int:
    """Refuse a score that does not return an array like its input, and return the channels of its states."""
    if shape[2] == GREY:  # A purifier repeats grey images for a colour score.
        shape = (*shape[:2], channels_needed(model.source, score, "score", shape[:2]) or GREY)
    return _checked_output(model, score, "score", shape)[2]


def finish_classifier(model: Opened, logits: Logits, shape: Shape) -> tuple[Logits, int]:
    """The classifier, checked and made to take images of that shape, and its number of classes."""
    logits = repeat_grey_channels(model.source, logits, "classifier", shape)
    return logits, _checked_output(model, logits, "classifier", shape)[0]


def check_labels(model: Opened, classes: int, data: Dataset, *, is_whole_source: bool) -> None:
    """Refuse labels that the classifier has no class for, and a whole source that spans far fewer classes."""
    top = int(data.require_labels().max())
    # With ten images per class to draw from, labels that all miss the upper half are of another data set.
    misses_upper_half = is_whole_source and len(data) >= 10 * classes and 2 * (top + 1) < classes
    if top >= classes or misses_upper_half:
        raise InputError(f"{data.name} has labels up to {top}, but {model.source} has {classes} classes.")
