"""A job's models and images, loaded and checked against each other before anything compiles."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.purifiers import PurifierSource
from jaxpure.checkpoints.user_functions import UserFunction
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.protocols import HasImageSize, Logits, Score


def _output_shape(model: Model | UserFunction, built: Any, size: int, images: str, *more: Any) -> tuple[int, ...]:
    """The shape of the output for one image, refusing a size that the model does not take."""
    if isinstance(built, HasImageSize) and built.image_size not in (None, size):
        size_is_assumed = isinstance(model, Model) and "image_size" in model.assumed
        hint = " If it was trained at that size, give --image-size." if size_is_assumed else ""
        raise InputError(
            f"{images} has {size}x{size} images, but {model.source} takes {built.image_size}x{built.image_size}.{hint}"
        )
    return jax.eval_shape(lambda function, *rest: function(*rest), built, jnp.zeros((1, size, size, 3)), *more).shape


def check_score(model: Model | UserFunction, score: Score, size: int, images: str) -> None:
    """Refuse a score that does not return an array like its input. `images` is what messages call them."""
    shape = _output_shape(model, score, size, images, jnp.ones(()))
    if shape != (1, size, size, 3):
        raise InputError(f"{model.source} returns shape {shape} for one image; a score has its input's shape.")


def count_classes(model: Model | UserFunction, logits: Logits, size: int, images: str) -> int:
    """The classifier's classes, refusing images of a size that it does not take."""
    return _output_shape(model, logits, size, images)[-1]


def check_classifier(model: Model | UserFunction, logits: Logits, data: Dataset) -> None:
    """Refuse labels that the classifier has no class for, or that span far fewer classes than it has."""
    classes = count_classes(model, logits, data.image_size, data.name)
    top = int(data.require_labels().max())
    # With ten images per class to draw from, labels that all miss the upper half are of another data set.
    misses_upper_half = len(data) >= 10 * classes and 2 * (top + 1) < classes
    if top >= classes or misses_upper_half:
        raise InputError(f"{data.name} has labels up to {top}, but {model.source} has {classes} classes.")


def check_purifier(
    purifier: PurifierSource, model: Model | UserFunction | None, score: Score | None, size: int, images: str
) -> None:
    """Refuse images of a size that a purifier's networks do not take. `score` is built from `model`."""
    if purifier.options.diffuses:
        assert model is not None and score is not None
        check_score(model, score, purifier.options.scaled_size or size, images)
    if purifier.trained and purifier.trained.role == "ebm":
        trained = purifier.trained.network.config.image_size
        if size != trained:
            raise InputError(f"{images} has {size}x{size} images, but the energy was trained on {trained}x{trained}.")
