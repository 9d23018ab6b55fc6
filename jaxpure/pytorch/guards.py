"""Refusing, at trace time, a derivative that a PyTorch module does not have. This file does not import torch.

The guard is a primitive, so that the straight-through gradient finds it in a traced program and can switch it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from jaxpure.errors import InputError

Reason = Callable[[], str | None]
"""Returns the message that refuses a derivative, or None if the derivative exists."""


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """What is known of a module's exact and straight-through derivatives. Each function is called only when needed."""

    refuses_exact: Reason
    refuses_straight_through: Reason
    hides_gradient: Callable[[], bool]


def _evaluate(x: Array, **_: Any) -> list[Array]:
    return [x, jnp.asarray(False)]


def _types(x: Any, **_: Any) -> list[Any]:
    return [x, jax.typeof(np.False_)]


def _differentiate(primals: Any, tangents: Any, *, guard: Guard, straight_through: bool) -> tuple[list, list]:
    """The guard is not bound again, so a gradient that the defence takes for itself cannot be switched later."""
    if message := guard.refuses_straight_through() if straight_through else guard.refuses_exact():
        raise InputError(message)
    return [primals[0], jnp.asarray(straight_through)], [tangents[0], ad.Zero(jax.typeof(np.False_).to_tangent_aval())]


guard_p = Primitive("derivative_guard")
guard_p.multiple_results = True
guard_p.def_impl(_evaluate)
guard_p.def_abstract_eval(_types)
mlir.register_lowering(guard_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[guard_p] = _differentiate
batching.primitive_batchers[guard_p] = lambda arrays, axes, **params: (guard_p.bind(*arrays, **params), [*axes, None])


def guarded(x: Array, guard: Guard) -> tuple[Array, Bool[Array, ""]]:
    """Return x, and whether it is being differentiated straight-through. The guard may refuse either derivative."""
    x, straight_through = guard_p.bind(x, guard=guard, straight_through=False)
    return x, straight_through


def without_derivative(x: Array, reason: str) -> Array:
    """Return x. Differentiating through it in any way raises an `InputError` that gives the reason."""
    return guarded(x, Guard(lambda: reason, lambda: reason, lambda: False))[0]
