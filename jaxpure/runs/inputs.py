"""The models and images of a study, loaded and checked against each other before anything compiles."""

import functools
import hashlib
import importlib
import os
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checkpoints.loading import as_classifier, as_score, open_model
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.models.tuning import without_cpu_kernel
from jaxpure.protocols import Images, Logits, as_pytree
from jaxpure.runs.study import Inputs

_OBJECT = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")


def is_object(name: str) -> bool:
    """Whether the name has the form "package.module:name"."""
    return bool(_OBJECT.fullmatch(name))


def own_identity(name: str, function: Any) -> dict[str, Any]:
    """Of a user's function, only the name and the arrays can be known.

    It may hold one of our networks. Stored hashes are of their arrays without the CPU kernel, built or not.
    """
    leaves = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(without_cpu_kernel(function)))
    return {"sha256": hashlib.sha256(leaves).hexdigest(), "architecture": name}


def study_data(inputs: Inputs) -> Dataset:
    """The whole source that a run's images are taken from."""
    return load_data(inputs.data, size=inputs.crop)


def import_object(name: str) -> Any:
    """The callable at "package.module:name", which may lie in the current folder."""
    if not is_object(name):
        raise InputError(f"{name!r} is not of the form package.module:name.")
    module, attribute = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot import {name}: {error}.") from None
    if not callable(found):
        raise InputError(f"{name} is a {type(found).__name__}, which cannot be called.")
    return found


class Loaded:
    """A score model or classifier, from a checkpoint or the user's own "package.module:name"."""

    def __init__(self, source: str, kind: str, **overrides: Any) -> None:
        self.source, self.kind = source, kind
        self.model = None if is_object(source) else open_model(source, **overrides)
        self._by_precision: dict[str, Any] = {}
        self.image_size: int | None = getattr(self.at("float32"), "image_size", None)

    def at(self, precision: str) -> Any:
        """The callable pytree. A user's own function decides its precision itself."""
        if precision not in self._by_precision:
            adapt = as_score if self.kind == "score" else as_classifier
            function = adapt(self.model, self.source, precision) if self.model else import_object(self.source)
            self._by_precision[precision] = as_pytree(function)
        return self._by_precision[precision]

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to go on."""
        return self.model.identity() if self.model else own_identity(self.source, self.at("float32"))

    def output_shape(self, size: int, name: str) -> tuple[int, ...]:
        """The shape of the output for one image of `name`, refusing a size that the model does not take."""
        if self.image_size not in (None, size):
            hint = (
                " If it was trained at that size, give --image-size."
                if self.model and "image_size" in self.model.assumed
                else ""
            )
            raise InputError(
                f"{name} has {size}x{size} images, but {self.source} takes {self.image_size}x{self.image_size}.{hint}"
            )
        arguments = [jnp.zeros((1, size, size, 3)), *([jnp.ones(())] if self.kind == "score" else [])]
        return jax.eval_shape(lambda function, *rest: function(*rest), self.at("float32"), *arguments).shape

    def check_score(self, size: int, name: str) -> None:
        """Refuse a score that does not return an array like its input."""
        if (shape := self.output_shape(size, name)) != (1, size, size, 3):
            raise InputError(f"{self.source} returns shape {shape} for one image; a score has its input's shape.")


def check_classifier(classifier: Loaded, data: Dataset) -> None:
    """Refuse labels that the classifier has no class for, or that span far fewer classes than it has."""
    classes = classifier.output_shape(data.image_size, data.name)[-1]
    top = int(data.require_labels().max())
    # With ten images per class to draw from, labels that all miss the upper half are of another data set.
    if top >= classes or (len(data) >= 10 * classes and 2 * (top + 1) < classes):
        raise InputError(f"{data.name} has labels up to {top}, but {classifier.source} has {classes} classes.")


@jax.jit
def _predict(logits: Logits, images: Images) -> jax.Array:
    return logits(images).argmax(-1)


def predict_all(logits: Logits, images: np.ndarray) -> np.ndarray:
    """The most likely class of each NHWC image in [0, 1], a few hundred at a time."""
    return np.concatenate([_predict(logits, images[start : start + 250]) for start in range(0, len(images), 250)])
