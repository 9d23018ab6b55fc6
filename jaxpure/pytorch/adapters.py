"""A PyTorch module, translated or behind a callback, as `score(x, s)`, `logits(x)` or `purify(keys, x)`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import as_batch, as_images, check_keys
from jaxpure.protocols import Images, Keys, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchScore:
    """The module `network(keys, x, s)` as a score. `image_size` is None unless it takes only one size."""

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
    """The module `network(keys, x)` as a classifier. `image_size` is None unless it takes only one size."""

    network: Callable[..., Array]
    image_size: int | None = static(None)

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        return self.network(None, as_images(x).astype(jnp.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TorchPurifier:
    """The module `network(keys, x)` as a purifier."""

    network: Callable[..., Array]

    def __call__(self, keys: Keys, x: Images) -> Images:
        x = as_images(x)
        check_keys(keys, x)
        return self.network(keys, x.astype(jnp.float32))
