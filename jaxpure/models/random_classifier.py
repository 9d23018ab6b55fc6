"""Wrapping a random classifier, `logits(keys, x)`, so that it can be called as `logits(x)`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.protocols import Images, Keys, Logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomClassifier:
    """Calls `logits` with the keys that `with_keys` has set, so that code that wraps a classifier need not pass keys.

    Without keys, each position in a batch gets one fixed noise sample. That is used to check and to identify the
    classifier, and never to attack or to score it.
    """

    logits: Callable[[Keys, Images], Float[Array, "batch classes"]]
    keys: Keys | None = None

    called_as = "logits(keys, x)"

    @property
    def image_size(self) -> int | None:
        """The image size that the classifier was trained at, or None if the classifier does not record it."""
        return getattr(self.logits, "image_size", None)

    @property
    def channels(self) -> int | None:
        """The number of channels that the classifier was trained on, or None if the classifier does not record it."""
        return getattr(self.logits, "channels", None)

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        return self.logits(image_keys(0, jnp.arange(len(x))) if self.keys is None else self.keys, x)


def _ends_search(node: Any) -> bool:
    return isinstance(node, RandomClassifier | nnx.Module)


def is_random_classifier(logits: Logits) -> bool:
    """Whether the classifier is, or wraps, a `RandomClassifier`."""
    return any(isinstance(node, RandomClassifier) for node in jax.tree.leaves(logits, is_leaf=_ends_search))


def with_keys(logits: Logits, keys: Keys) -> Logits:
    """Bind a batch's keys to the classifier. Its noise is independent of a purifier's noise under the same keys."""
    if not is_random_classifier(logits):
        return logits
    own = addressed(keys, Stream.CLASSIFIER, 0)

    def keyed(node: Any) -> Any:
        return dataclasses.replace(node, keys=own) if isinstance(node, RandomClassifier) else node

    return jax.tree.map(keyed, logits, is_leaf=_ends_search)
