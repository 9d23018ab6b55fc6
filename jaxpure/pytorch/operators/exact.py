"""Arithmetic that rounds after each operation, as PyTorch's does.

XLA multiplies by a divisor's reciprocal, merges constants, and fuses a product with the sum that reads it. Each
moves the last bit. On an 8-bit image, x · 255 lies exactly on a step of `floor`, so that bit decides a whole level.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.pytorch.values import Layout, Value

ARITHMETIC = {"add", "sub", "mul", "div", "pow", "reciprocal", "mean", "_to_copy"}
"""The operators that XLA would merge with those around them."""
STEPS = {"floor", "ceil", "round", "trunc", "sign"}
"""The operators that give whole numbers, which no longer carry the rounding errors of their operands."""


def sealed(x: Value) -> Value:
    """The same value, which a compiler cannot merge with what reads it. XLA drops its own barriers before it fuses."""
    layout = Layout.of(x)
    array = layout.array(x)
    return layout.value(jnp.where(jnp.isnan(array), array + array, array))


def true_divide(a: Any, b: Any) -> Array:
    """a / b by a true division. The divisor is disguised so that the compiler cannot treat it as a constant."""
    dtype = jnp.result_type(a, b, float)
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    return a / jnp.where(jnp.isnan(a), jnp.nan, b)
