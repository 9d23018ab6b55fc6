"""The scan that every purifier's steps run in. Its gradient keeps their activations if they fit, or recomputes them.

A chain keeps all of its steps or none. To keep only the last few would compile the network twice, for a small share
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
"""A longer chain of any real network does not fit, and it takes a trace of the gradient to find that out."""
_SHARE_OF_DEVICE = 0.25
"""What one call may keep where nobody has sized the batch, since the rest of the caller's program is not known."""
_CHEAP = {"broadcast_in_dim", "concatenate", "pad", "reshape", "slice", "split", "squeeze", "stack", "transpose"}
_CHEAP |= {"unstack", "convert_element_type", "select_n", "eq", "gt", "lt", "max", "min"}
_CHEAP |= {"add", "sub", "mul", "div", "neg", "exp", "logistic", "rsqrt", "integer_pow"}
"""The primitives that are repeated in any case. Their results take about as long to copy as to compute."""

# Unlike a ContextVar, this is part of the key under which `jax.jit` caches a trace.
_share = jax.make_user_context(1.0)


def recomputing() -> contextlib.AbstractContextManager[Any]:
    """A context in which the purifiers that are called keep one state a step, and recompute all else on the way back.

    Each call of a purifier knows only its own batch. So use this where one gradient spans many calls, as in a loop or
    under `jax.vmap`.
    """
    return _share(0.0)


def keeping() -> contextlib.AbstractContextManager[Any]:
    """A context in which purifiers keep their activations, for a caller who has made sure that they fit."""
    return _share(math.inf)


def is_keeping() -> bool:
    """Whether this is within `keeping`."""
    return _share.value == math.inf


def sharing(parts: float) -> contextlib.AbstractContextManager[Any]:
    """A context for a purifier that takes each image through so many chains, which divide its memory among them.

    Less than one part gives more room than a batch is sized for, but no more of the device.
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
    """Whether so many such steps fit. By the time of asking, what the step has closed over may be dead tracers."""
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
