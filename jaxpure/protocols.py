"""The callables that the rest of the package works on, and how they enter compiled programs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jaxtyping import Array, Float, Key

Images = Float[Array, "batch h w c"]
Keys = Key[Array, " batch"]

Score = Callable[[Images, Float[Array, ""]], Images]
"""`score(x, s)`: the gradient of log p_s at states x on the [-1, 1] scale, for a scalar s in (0, 1]."""

Logits = Callable[[Images], Float[Array, "batch classes"]]
"""`logits(x)` for images in [0, 1]."""

Purify = Callable[[Keys, Images], Images]
"""`purify(keys, x)` from [0, 1] to [0, 1], with one key per image."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a pytree dataclass that shapes the compiled program, and is not one of its arguments."""
    return dataclasses.field(default=default, metadata={"static": True})


def as_pytree(function: _Function) -> _Function:
    """Make any callable a valid argument of `jax.jit`.

    A callable pytree passes through, so that its weights are arguments and not compiled-in constants.
    """
    if jax.tree_util.all_leaves([function]):
        return cast(_Function, jax.tree_util.Partial(function))
    return function
