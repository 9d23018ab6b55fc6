"""Loading the library that is compiled from this folder's C++ at installation, and calling its handlers."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.kernels.platforms import Passes

_HANDLERS = [f"jaxpure_{name}" for name in ("forward", "backward", "attention", "layer_norm", "depthwise", "slope")]
FORWARD, TANGENT, BACKWARD = np.arange(3, dtype=np.int32)
"""The values of `Pass` in sizes.h."""

_VECTORS = {4: "128-bit", 8: "AVX2", 16: "AVX-512"}


class Unavailable(Exception):
    """The compiled library cannot be used. The message gives the reason."""


@functools.cache
def load() -> str:
    """Register the handlers with XLA, and return the name of the vectors that they use on this processor."""
    found = importlib.util.find_spec("jaxpure.kernels.cpu._built")
    if not (found and found.origin):
        raise Unavailable("it was not built, and building it needs a C++17 compiler during installation")
    jax.devices("cpu")  # Until the back end has started, JAX may put off registering, and would fail only then.
    try:
        library = ctypes.CDLL(found.origin)
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        raise Unavailable(f"its build is not compatible with this system or this jaxlib ({error})") from error
    return _VECTORS[library.jaxpure_lanes()]


def call(handler: str, shapes: Sequence[tuple[int, ...]], *operands: Array | None, **options: Any) -> Sequence[Array]:
    """The handler's float32 results, of these shapes. An operand that is None goes as an empty array."""
    load()
    function = jax.ffi.ffi_call(handler, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    return function(*(np.zeros(0, np.float32) if operand is None else operand for operand in operands), **options)


def passes_of(run: Callable[[np.int32, Array, Array | None, Any], Array]) -> Passes:
    """The passes of a handler that does all three, as `run(which, x, change, weights)`."""
    return Passes(
        lambda x, weights: run(FORWARD, x, None, weights),
        lambda images, weights: run(TANGENT, images[0], images[1], weights),
        lambda images, weights: run(BACKWARD, images[0], images[1], weights),
    )
