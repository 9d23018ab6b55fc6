"""The scan that every purifier's steps run in. Its gradient keeps their activations if they fit, or recomputes them.

A chain keeps all of its steps or none. Keeping only the last few would compile the network twice, to save a small part
of a long chain's time. The gradient is the same either way, up to rounding.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxpure.devices.memory import activation_bytes, total_bytes

MOST_KEPT_STEPS = 32
"""A real network's activations never fit for a longer chain, and testing that would cost a trace of the gradient."""
_SHARE_OF_DEVICE = 0.25
"""The fraction of the device's memory that one call may keep by default. The caller's other needs are unknown."""
_CHEAP = {"broadcast_in_dim", "concatenate", "pad", "reshape", "slice", "split", "squeeze", "stack", "transpose"}
_CHEAP |= {"unstack", "convert_element_type", "select_n", "eq", "gt", "lt", "max", "min"}
_CHEAP |= {"add", "sub", "mul", "div", "neg", "exp", "logistic", "rsqrt", "integer_pow"}
"""The primitives that are always recomputed. Their results take about as long to copy as to compute."""

# Unlike a ContextVar, this is part of the key under which `jax.jit` caches a trace.
_share = jax.make_user_context(1.0)


def recomputing() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the gradients of purifiers recompute their activations, to save memory.

    By default, a purifier's gradient keeps the activations of all steps if they fit in memory. Each call decides that
    from its own batch alone, so it can run out of memory if one gradient spans many calls, as in a loop or under
    `jax.vmap`. A purifier that is called inside this context stores only one state per step, and recomputes everything
    else in the backward pass. The gradient is the same, up to rounding.

    Returns:
        A context manager, for use in a `with` statement around the calls of the purifier.

    Examples:
        >>> import jax, jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> purify, keys = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=5), jaxpure.image_keys(0, [0])
        >>> with blocks.recomputing():
        ...     gradient = jax.grad(lambda x: purify(keys, x).sum())(jnp.full((1, 8, 8, 3), 0.5))
        >>> gradient.shape
        (1, 8, 8, 3)
    """
    return _share(0.0)


def keeping() -> contextlib.AbstractContextManager[Any]:
    """A context in which purifiers keep their activations, for a caller who has made sure that they fit."""
    return _share(math.inf)


def is_keeping() -> bool:
    """Whether the caller is inside a `keeping` context."""
    return _share.value == math.inf


def sharing(parts: float) -> contextlib.AbstractContextManager[Any]:
    """A context for a purifier that runs `parts` chains on each image, which share its memory equally.

    A value below 1 allows more memory than the batch was sized for, but not a larger fraction of the device.
    """
    return _share(_share.value / parts)


def _pullback(function: Callable[[Any, Any], Any], others: Any, x: Any) -> Any:
    return jax.vjp(functools.partial(function, others), x)[1]


def kept_bytes(function: Callable[[Any, Any], Any], others: Any, x: Any) -> float:
    """The bytes that the gradient of `function(others, x)` in x holds between its two passes, besides the arguments.

    The function is only traced. If it has no gradient the answer is infinite.
    """
    try:
        program = jax.make_jaxpr(functools.partial(_pullback, function))(others, x).jaxpr
    except Exception:  # A user's code may raise anything. If the real gradient meets it too, it is reported there.
        return math.inf
    made = {each for each in program.outvars if isinstance(each, Var)} - {*program.invars, *program.constvars}
    return sum(each.aval.size * each.aval.dtype.itemsize for each in made)  # type: ignore[attr-defined]


def _checkpointed(step: Callable[..., Any], keeps: Callable[[], bool]) -> Callable[..., Any]:
    """JAX asks the policy only when it takes a gradient, so a forward pass never calls `keeps`.

    The step must be one jitted call. Otherwise JAX rounds every kept value to its own type, which is one more copy.
    """
    return jax.checkpoint(step, prevent_cse=False, policy=lambda kind, *_, **__: kind.name not in _CHEAP and keeps())


def _fits_once_asked(step: Callable[..., Any], carry: Any, entry: Any, steps: int, share: float) -> Callable[[], bool]:
    """A test of whether `steps` such steps fit. When it runs, the step's closure may hold dead tracers."""
    traced = jax.make_jaxpr(step)(carry, entry)
    program, constants = traced.jaxpr, [each.aval for each in traced.jaxpr.constvars]
    images, *others = traced.in_avals

    def next_images(given: tuple[list[Any], list[Any]], x: Any) -> Any:
        return jaxpr_as_fun(ClosedJaxpr(program, given[0]))(x, *given[1])[0]

    @functools.cache
    def fits() -> bool:
        sized_for = activation_bytes(images.shape)  # type: ignore[attr-defined]
        room = min(share * sized_for, min(share, 1) * _SHARE_OF_DEVICE * total_bytes())
        return steps * kept_bytes(_checkpointed(next_images, lambda: True), (constants, others), images) <= room

    return fits


def scan_steps(body: Callable[[Any, Any], tuple[Any, Any]], start: Any, entries: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, for a carry whose first array is a batch of images.

    Outside `keeping` and `recomputing`, the gradient keeps the activations if those of all steps take no more than
    the batch was sized for, and no more than a quarter of the device's memory.
    """
    steps, share = len(jax.tree.leaves(entries)[0]), _share.value
    step = jax.jit(body)

    def checkpointed(carry: Any, entry: Any) -> tuple[Any, Any]:
        if 0 < share < math.inf and steps <= MOST_KEPT_STEPS:
            return _checkpointed(step, _fits_once_asked(step, carry, entry, steps, share))(carry, entry)
        return _checkpointed(step, lambda: share == math.inf)(carry, entry)

    return jax.lax.scan(checkpointed, start, entries)
