"""A user's own attack."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.defence import Defence
from jaxpure.contracts.outputs import described, require_finite
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import ThreatModel


@jax.jit
def _defended(defence: Defence, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
    if defence.known_keys is not None and len(x) != len(defence.known_keys):
        raise InputError(
            "With --known-noise each image has its own fixed noise, so your attack must call logits on all "
            f"{len(defence.known_keys)} images that it was given, in their order. It called logits on {len(x)}."
        )
    return defence(keys, x)


class UserAttack(NamedTuple):
    """A user's `function(logits, keys, x, labels, *, norm, budget)`. It runs outside `jit`, so it may be any code."""

    name: str
    function: Callable[..., Any]
    keywords: Mapping[str, Any]

    def __call__(
        self, view: Defence, keys: Keys, data: Dataset, threat: ThreatModel
    ) -> Float[np.ndarray, "batch h w c"]:
        """Run the attack. Its points are finite and of the right shape, but may lie beyond the budget."""
        logits, x, labels = jax.tree_util.Partial(_defended, view), jnp.asarray(data.floats()), jnp.asarray(data.labels)
        found = self.function(logits, keys, x, labels, norm=threat.norm, budget=threat.budget, **self.keywords)
        if getattr(found, "shape", None) != (shape := threat.origin(x).shape) or np.asarray(found).dtype.kind != "f":
            meaning = (
                "" if shape == x.shape else f" Under --norm {threat.norm} an attack must return the {threat.stored_as}."
            )
            raise InputError(
                f"The attack {self.name} returned {described(found)}, but must return floats of shape {shape}.{meaning}"
            )
        points = np.asarray(found, np.float32)
        require_finite(
            points,
            data.ids,
            lambda image: f"The attack {self.name} returned values that are not finite for image {image}.",
        )
        return points
