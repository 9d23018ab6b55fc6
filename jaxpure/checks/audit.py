"""Testing that a purifier's noise is repeatable, its rounding error is small and its gradient is correct."""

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
    """The result of `audit`: the measurements, and whether the purifier passed each of the three tests.

    The verdicts are the properties `shares_noise`, `resolves_epsilon` and `gradient_matches`. Printing the result
    gives one line for each test. All distances are L2 norms per image, on the scale of the purifier's output.

    Attributes:
        epsilon: The L2 norm of the test perturbation that was added to each image.
        repeat_gap: The distance between the outputs of two calls with the same keys. It is the largest over the
            images.
        key_gap: The distance between the outputs of two calls with different keys. It is the largest over the images,
            and it is 0 for a deterministic purifier.
        signal: The change in the output that the test perturbation causes. It is the median over the images.
        rounding_floor: The part of that change that is not linear in the perturbation, which estimates the rounding
            error in `signal`. It is the median over the images.
        gradient_error: The relative error of the reverse-mode gradient against central finite differences. It is the
            largest over the images, at the step size that agrees best. It is `None` if JAX cannot differentiate the
            purifier.
    """

    epsilon: float
    repeat_gap: float
    key_gap: float
    signal: float
    rounding_floor: float
    gradient_error: float | None

    @property
    def shares_noise(self) -> bool:
        """Whether two calls with the same keys use the same noise.

        `repeat_gap` may be up to 3% of `key_gap`, or 1e-5 if that is larger, because some kernels round differently
        from call to call.
        """
        return self.repeat_gap <= max(_TOLERANCE * self.key_gap, 1e-5)

    @property
    def resolves_epsilon(self) -> bool:
        """Whether the rounding error is below 3% of the change that a perturbation of norm `epsilon` causes."""
        return self.rounding_floor < _TOLERANCE * self.signal

    @property
    def gradient_matches(self) -> bool:
        """Whether JAX can differentiate the purifier, and the gradient is within 3% of finite differences."""
        return self.gradient_error is not None and self.gradient_error < _TOLERANCE

    def __str__(self) -> str:
        noise = (
            f"Repeatable noise: the L2 distance between two outputs is {self.repeat_gap:.3g} with the same keys, "
            f"and {self.key_gap:.3g} with different keys."
        )
        rounding = (
            f"Rounding: a perturbation of L2 norm {self.epsilon:g} changes the output by {self.signal:.3g}, "
            f"with a rounding error of about {self.rounding_floor:.3g}."
        )
        if self.gradient_error is None:
            gradient = "Gradient: the purifier is not differentiable in JAX."
        else:
            gradient = f"Gradient: the relative error against finite differences is {self.gradient_error:.2g}."
        lines = [(self.shares_noise, noise), (self.resolves_epsilon, rounding), (self.gradient_matches, gradient)]
        return "\n".join(f"{'pass' if passed else 'FAIL'}  {text}" for passed, text in lines)


def _other_keys(keys: jax.Array) -> jax.Array:
    typed = jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    fold = jax.vmap(jax.random.fold_in, (0, None)) if keys.ndim > (0 if typed else 1) else jax.random.fold_in
    return fold(keys, 1)


def _gradient_error(function: Callable[[Images], Images], x: Images, v: Images, epsilon: float) -> float | None:
    """Two checks of ⟨Jᵀu, v⟩ = ⟨u, J v⟩, each with the vectors aligned so that neither side is near 0.

    Taking u along the measured J v finds paths that the gradient omits; taking v along Jᵀu finds spurious ones.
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

    # Rounding dominates short steps and curvature dominates long ones; a correct gradient matches at some step size.
    return min(error(epsilon * factor) for factor in (1, 10, 100))


@true_float32()
def audit(purify: Callable[[Any, Images], Images], keys: jax.Array, images: Images, *, epsilon: float = 1e-3) -> Audit:
    """Test whether a purifier's noise is repeatable, its rounding error is small and its gradient is correct.

    Paired comparisons and gradient attacks assume all three properties. The tests are:

    1. **Repeatable noise.** Two calls with the same keys must give the same output. The purifier is called without
       `jit`, so that noise from a global random generator is detected.
    2. **Rounding.** For the purifier f and a random direction v of unit L2 norm, the change in the output is
       `‖f(x + εv) - f(x - εv)‖ / 2`. Its rounding error is estimated as `‖f(x + εv) + f(x - εv) - 2 f(x)‖ / √3`, and
       must be below 3% of the change.
    3. **Gradient.** The reverse-mode gradient must agree with central finite differences to within 3%, at one or
       more of the step sizes ε, 10ε and 100ε.

    An audit costs 18 purifications of the batch and 3 backward passes.

    Args:
        purify: The purifier, as a function `purify(keys, images)` that returns a batch of NHWC images.
        keys: JAX random keys in the form that `purify` accepts: a single key, or one key per image as `image_keys`
            returns them.
        images: Floating-point images of shape `(batch, height, width, channels)`, in the pixel range that `purify`
            expects. That range is [0, 1] for the built-in purifiers.
        epsilon: The L2 norm ε of the test perturbation of each image. It must be above 0.

    Returns:
        An `Audit` with the measurements and the verdict of each test. A test that fails does not raise an error.

    Raises:
        InputError: If `images` is not a floating-point array with four axes, or if `epsilon` is not above 0.

    Examples:
        A diffusion purifier passes all three tests:

        >>> import jaxpure, jax.numpy as jnp
        >>> keys, images = jaxpure.image_keys(0, [0]), jnp.full((1, 8, 8, 3), 0.5)
        >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
        >>> report = jaxpure.audit(purify, keys, images)
        >>> report.shares_noise, report.resolves_epsilon, report.gradient_matches
        (True, True, True)

        A purifier that masks its gradient fails the third test:

        >>> import jax
        >>> jaxpure.audit(lambda keys, x: jax.lax.stop_gradient(x), keys, images).gradient_matches
        False
    """
    x = jnp.asarray(images)
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating) or not epsilon > 0:
        raise InputError(
            "audit needs floating-point images of shape (batch, height, width, channels) and an epsilon above 0, "
            f"but it got {x.dtype} images of shape {x.shape} and epsilon={epsilon}."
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
