"""Random operators. Each takes a key and the result's shape, and then the operator's own arguments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array

from jaxpure.pytorch.values import Value, plain

Shape = tuple[int, ...]


def _normal(key: Array, shape: Shape, mean: Value = 0, deviation: Value = 1) -> Array:
    """Sample normal noise. As in PyTorch, the mean and the deviation get no gradient."""
    return jax.lax.stop_gradient(plain(mean) + plain(deviation) * random.normal(key, shape, jnp.float32))


def _uniform(key: Array, shape: Shape, low: float = 0, high: float = 1) -> Array:
    return random.uniform(key, shape, jnp.float32, low, high)


def _integers(key: Array, shape: Shape, low: int, high: int) -> Array:
    return random.randint(key, shape, low, high, jnp.int32)


ROWS: dict[str, Callable[..., Value]] = {
    "randn randn.generator randn_like randn_like.generator": lambda key, shape, _: _normal(key, shape),
    "normal_functional": lambda key, shape, _, mean, deviation: _normal(key, shape, mean, deviation),
    "normal.float_float": lambda key, shape, mean, deviation, _: _normal(key, shape, mean, deviation),
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor": _normal,
    "rand rand.generator rand_like": lambda key, shape, _: _uniform(key, shape),
    "uniform": lambda key, shape, _, low, high: _uniform(key, shape, low, high),
    "bernoulli": lambda key, shape, p: _uniform(key, shape) < plain(p),
    "bernoulli.p bernoulli.Tensor": lambda key, shape, _, p: _uniform(key, shape) < plain(p),
    "exponential": lambda key, shape, _, rate: random.exponential(key, shape, jnp.float32) / rate,
    "randint randint.generator": lambda key, shape, high, _: _integers(key, shape, 0, high),
    "randint.low randint.low_generator": lambda key, shape, low, high, _: _integers(key, shape, low, high),
    "randint_like": lambda key, shape, _, high: _integers(key, shape, 0, high),
    "randint_like.low_dtype": lambda key, shape, _, low, high: _integers(key, shape, low, high),
    "randperm randperm.generator": lambda key, shape, count: random.permutation(key, count),
}
