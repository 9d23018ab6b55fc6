"""A user's own attack."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.defence import Defence
from jaxpure.contracts.outputs import described, require_finite
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys


@jax.jit
def _defended(defence: Defence, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
    return defence(keys, x)


class UserAttack(NamedTuple):
    """`function(logits, keys, x, labels, *, norm, budget)`. It is called outside `jit`, so it may be any Python."""

    name: str
    function: Callable[..., Any]
    keywords: Mapping[str, Any]

    def __call__(self, view: Defence, keys: Keys, data: Dataset, ball: Ball) -> Float[np.ndarray, "batch h w c"]:
        """Run the attack. Its images are finite and of the right shape, but may lie outside the ball."""
        logits, x, labels = jax.tree_util.Partial(_defended, view), jnp.asarray(data.floats()), jnp.asarray(data.labels)
        found = self.function(logits, keys, x, labels, norm=ball.norm, budget=ball.budget, **self.keywords)
        if getattr(found, "shape", None) != x.shape or np.asarray(found).dtype.kind != "f":
            raise InputError(f"{self.name} returns {described(found)}, but must return floats of shape {x.shape}.")
        images = np.asarray(found, np.float32)
        require_finite(images, data.ids, lambda image: f"The result of {self.name} is not finite for image {image}.")
        return images
