"""Checking that a purifier's noise, rounding and gradient are what a measurement will assume."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.diffusion.noise import norms, unit
from jaxpure.errors import InputError
from jaxpure.protocols import Images, true_float32

_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class Audit:
    """Distances are L2 per image, on the purifier's own scale, and the largest over the batch unless stated."""

    epsilon: float
    repeat_gap: float
    """The distance between the outputs of two calls with the same key."""
    key_gap: float
    """The distance between the outputs of calls with different keys; 0 for a deterministic purifier."""
    signal: float
    """The change that a perturbation of length `epsilon` makes, for the median image."""
    rounding_floor: float
    """The part of `signal` that is not linear in the perturbation, for the median image."""
    gradient_error: float | None
    """The relative error of reverse mode against central differences; None if JAX cannot differentiate."""

    @property
    def shares_noise(self) -> bool:
        """Whether one key gives one noise. Kernels that round differently between calls do not count against it."""
        return self.repeat_gap <= max(_TOLERANCE * self.key_gap, 1e-5)

    @property
    def resolves_epsilon(self) -> bool:
        """Whether a finite difference at `epsilon` measures the perturbation's effect to within 3%."""
        return self.rounding_floor < _TOLERANCE * self.signal

    @property
    def gradient_matches(self) -> bool:
        """Whether the gradient is within 3% of finite differences."""
        return self.gradient_error is not None and self.gradient_error < _TOLERANCE

    def __str__(self) -> str:
        error = "not differentiable" if self.gradient_error is None else f"relative error {self.gradient_error:.2g}"
        noise = f"one key gives one noise (gap {self.repeat_gap:.3g}; another key: {self.key_gap:.3g})"
        rounding = f"a push of {self.epsilon:g} is resolved (signal {self.signal:.3g}, floor {self.rounding_floor:.3g})"
        gradient = f"the gradient matches finite differences ({error})"
        lines = [(self.shares_noise, noise), (self.resolves_epsilon, rounding), (self.gradient_matches, gradient)]
        return "\n".join(f"{'pass' if passed else 'FAIL'}  {text}" for passed, text in lines)


def _other_keys(keys: jax.Array) -> jax.Array:
    typed = jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    fold = jax.vmap(jax.random.fold_in, (0, None)) if keys.ndim > (0 if typed else 1) else jax.random.fold_in
    return fold(keys, 1)


def _gradient_error(function: Callable[[Images], Images], x: Images, v: Images, epsilon: float) -> float | None:
    """Two checks of ⟨Jᵀu, v⟩ = ⟨u, J v⟩, each with the vectors aligned so that neither side is near 0.

    Taking u along the measured J v finds paths that the gradient drops; taking v along Jᵀu finds invented ones.
    """
    try:
        pullback = jax.vjp(function, x)[1]
    except (TypeError, ValueError, NotImplementedError):
        return None

    def error(step: float) -> float:
        def slope(along: Images) -> Images:
            return (function(x + step * along) - function(x - step * along)) / (2 * step)

        u = slope(v)
        (gradient,) = pullback(u)
        pairs = [(gradient * v, u * u), (gradient * unit(gradient), u * slope(unit(gradient)))]
        claimed, measured = np.array([[side.sum((1, 2, 3)) for side in pair] for pair in pairs]).swapaxes(0, 1)
        scale = np.maximum(np.maximum(abs(claimed), abs(measured)), np.finfo(np.float32).tiny)
        return float(np.nan_to_num(abs(claimed - measured) / scale, nan=np.inf).max())

    # Short steps drown in rounding and long ones in curvature; a correct gradient matches at one of them.
    return min(error(epsilon * factor) for factor in (1, 10, 100))


@true_float32()
def audit(purify: Callable[[Any, Images], Images], keys: jax.Array, images: Images, *, epsilon: float = 1e-3) -> Audit:
    """Test `purify(keys, images)` on NHWC images. `keys` is whatever it takes: one key, or one per image.

    The purifier is called as it is, without `jit`, so that noise from a global generator shows up. The cost is
    17 purifications and 3 backward passes.

    >>> import jaxpure, jax.numpy as jnp
    >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
    >>> report = jaxpure.audit(purify, jaxpure.image_keys(0, [0]), jnp.full((1, 8, 8, 3), 0.5))
    >>> report.shares_noise, report.resolves_epsilon, report.gradient_matches
    (True, True, True)
    """
    x = jnp.asarray(images)
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating) or not epsilon > 0:
        raise InputError(
            f"An audit needs a batch of float images and ε above 0, not {x.dtype} {x.shape} and {epsilon}."
        )

    def function(x: Images, keys: jax.Array = keys) -> Images:
        return jnp.asarray(purify(keys, x)).astype(jnp.promote_types(x.dtype, jnp.float32))

    v = unit(jax.random.normal(jax.random.key(0), x.shape, x.dtype))
    first, forth, back = function(x), function(x + epsilon * v), function(x - epsilon * v)
    return Audit(
        epsilon=epsilon,
        repeat_gap=float(norms(function(x) - first).max()),
        key_gap=float(norms(function(x, _other_keys(keys)) - first).max()),
        signal=float(jnp.median(norms(forth - back))) / 2,
        # Independent errors of size e give a second difference of √6 e, and a first difference of √2 e.
        rounding_floor=float(jnp.median(norms(forth + back - 2 * first))) / 3**0.5,
        gradient_error=_gradient_error(function, x, v, epsilon),
    )
