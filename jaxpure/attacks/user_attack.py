"""A user's own attack."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.defence import Defence
from jaxpure.checkpoints.user_functions import import_object
from jaxpure.checkpoints.user_options import keywords_for
from jaxpure.contracts import described
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError, RunError
from jaxpure.protocols import Images, Keys
from jaxpure.purifiers.catalogue import split_name


@jax.jit
def _defended(defence: Defence, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
    return defence(keys, x)


class UserAttack(NamedTuple):
    """`function(logits, keys, x, labels, *, norm, budget)`. It is called outside `jit`, so it may be any Python."""

    name: str
    function: Callable[..., Any]
    keywords: Mapping[str, Any]

    @classmethod
    def open(cls, text: str, target: int | None) -> "UserAttack":
        """From "package.module:name:option=value". One that is to aim at a `target` must take that keyword."""
        name, written = split_name(text)
        function = import_object(name)
        keywords = keywords_for(name, function, written, ("logits", "keys", "x", "labels", "norm", "budget", "target"))
        keywords |= {} if target is None else {"target": target}
        try:
            inspect.signature(function).bind(*range(4), norm=None, budget=None, **keywords)
        except TypeError as error:
            call = f"attack(logits, keys, x, labels, *, {', '.join(['norm', 'budget', *keywords])})"
            raise InputError(f"{name} cannot be called as {call}: {error}.") from None
        return cls(name, function, keywords)

    def identity(self) -> dict[str, Any]:
        """A hash of the function's own source, where Python can find that."""
        with contextlib.suppress(OSError, TypeError):
            return {"sha256": hashlib.sha256(inspect.getsource(self.function).encode()).hexdigest()}
        return {}

    def __call__(self, view: Defence, keys: Keys, data: Dataset, ball: Ball) -> Float[np.ndarray, "batch h w c"]:
        """What it returns, which is finite and of the right shape, but may lie anywhere."""
        logits, x, labels = jax.tree_util.Partial(_defended, view), jnp.asarray(data.floats()), jnp.asarray(data.labels)
        found = self.function(logits, keys, x, labels, norm=ball.norm, budget=ball.budget, **self.keywords)
        if getattr(found, "shape", None) != x.shape or np.asarray(found).dtype.kind != "f":
            raise InputError(f"{self.name} returns {described(found)}, but must return floats of shape {x.shape}.")
        images = np.asarray(found, np.float32)
        for image in data.ids[~np.isfinite(images).all((1, 2, 3))]:
            raise RunError(f"{self.name} returns values that are not finite for image {image}. It was not scored.")
        return images
