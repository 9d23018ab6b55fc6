"""A random classifier, `logits(keys, x)`, in the place of a `logits(x)`."""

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
    """Calls `logits` with the keys that `with_keys` has put in, so that whatever wraps a classifier need not pass them.

    Without keys, each place in a batch has one fixed noise sample. That serves to check and to identify the classifier,
    and never to attack or to score it.
    """

    logits: Callable[[Keys, Images], Float[Array, "batch classes"]]
    keys: Keys | None = None

    called_as = "logits(keys, x)"

    @property
    def image_size(self) -> int | None:
        """The size that the classifier was trained at, if it says so."""
        return getattr(self.logits, "image_size", None)

    @property
    def channels(self) -> int | None:
        """The channels that the classifier was trained on, if it says so."""
        return getattr(self.logits, "channels", None)

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        return self.logits(image_keys(0, jnp.arange(len(x))) if self.keys is None else self.keys, x)


def _ends_search(node: Any) -> bool:
    return isinstance(node, RandomClassifier | nnx.Module)


def is_random_classifier(logits: Logits) -> bool:
    """Whether the classifier is, or wraps, a `RandomClassifier`."""
    return any(isinstance(node, RandomClassifier) for node in jax.tree.leaves(logits, is_leaf=_ends_search))


def with_keys(logits: Logits, keys: Keys) -> Logits:
    """The classifier for the batch of these keys. Its noise is independent of a purifier's under the same keys."""
    if not is_random_classifier(logits):
        return logits
    own = addressed(keys, Stream.CLASSIFIER, 0)

    def keyed(node: Any) -> Any:
        return dataclasses.replace(node, keys=own) if isinstance(node, RandomClassifier) else node

    return jax.tree.map(keyed, logits, is_leaf=_ends_search)
