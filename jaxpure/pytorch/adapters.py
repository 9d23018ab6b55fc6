"""A PyTorch module, translated or run through a callback, as `score(x, s)`, `logits(x)` or `purify(keys, x)`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import as_batch, as_images, check_keys
from jaxpure.contracts.outputs import Shape, needs_keys, takes_keys
from jaxpure.models.random_classifier import RandomClassifier
from jaxpure.protocols import Images, Keys, Logits, static

if TYPE_CHECKING:
    from jaxpure.pytorch.callback import TorchCallback
    from jaxpure.pytorch.translated import Translated


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchScore:
    """The module `network(keys, x, s)` as a score. `image_size` is None unless it accepts only one size."""

    network: Callable[..., Array]
    image_size: int | None = static(None)

    def __call__(self, x: Images, s: Float[Array, ""] | float) -> Images:
        x, s = as_batch(x), jnp.asarray(s, jnp.float32)
        if s.size > 1:
            return jax.vmap(lambda x, s: self(x[None], s)[0])(x, s)
        return self.network(None, x.astype(jnp.float32), s.reshape(())).astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchClassifier:
    """The module `network(keys, x)` as `logits(x)`, or as `logits(keys, x)`, which a random module needs.

    `image_size` is None unless the module accepts only one size.
    """

    network: "Translated | TorchCallback"
    image_size: int | None = static(None)

    def is_random(self, shape: Shape) -> bool:
        """Whether the module draws noise for images of that shape."""
        return bool(self.network.trial(shape).draws_from)

    def __call__(self, x_or_keys: Images | Keys, x: Images | None = None) -> Float[Array, "batch classes"]:
        keys, x = (None, as_images(x_or_keys)) if x is None else (x_or_keys, as_images(x))
        trial = self.network.trial(x.shape[1:])
        if trial.draws_from:
            if keys is None:
                raise needs_keys(
                    trial.caller.name, f"it draws random numbers from {', '.join(sorted(trial.draws_from))}"
                )
            check_keys(keys, x)
        return self.network(keys if trial.draws_from else None, x.astype(jnp.float32))


def ready_for_keys(logits: Callable[..., Any]) -> Logits:
    """Wrap a classifier that may be random in a `RandomClassifier`.

    Every PyTorch classifier is wrapped, since only a run on images shows whether a module is random.
    """
    return RandomClassifier(logits) if isinstance(logits, TorchClassifier) or takes_keys(logits) else logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchPurifier:
    """The module `network(keys, x)` as a purifier."""

    network: "Translated | TorchCallback"

    def __call__(self, keys: Keys, x: Images) -> Images:
        x = as_images(x)
        check_keys(keys, x)
        return self.network(keys, x.astype(jnp.float32))
