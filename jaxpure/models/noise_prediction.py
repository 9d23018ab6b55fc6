"""The noise ε in a state x = α x₀ + σ ε, from a network that was trained on any schedule.

The network is evaluated at the time in its own schedule that has the same ratio r = σ/α. So a horizon means the same
amount of noise for every model.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.schedule import integrated_beta, sigma, time_at
from jaxpure.models.schedules import VE_LEVELS, Schedule
from jaxpure.protocols import Images

PerImage = Float[Array, "#batch"]


def _per_image(values: PerImage) -> Array:
    return values[:, None, None, None]


def _ve_noise(network: Any, u: Images, r: PerImage) -> Images:
    """The noise from a VE network, which returns the score of images in [0, 1], where the noise is half as large."""
    least, most = VE_LEVELS
    level = jnp.clip(r / 2, least, most)
    if network.config.fourier:
        return -_per_image(r / 2) * network((u + 1) / 2, level)
    # With sinusoids, the input is an index into 1,000 geometrically decreasing levels, and the output is score · level.
    return -_per_image(r / 2 / level) * network(u, 999 * jnp.log(most / level) / math.log(most / least))


def _sub_vp_noise(network: Any, u: Images, r: PerImage) -> Images:
    """The noise from a sub-VP network, whose states are exp(-B/2) x₀ + (1 - exp(-B)) ε, so that r = 2 sinh(B/2)."""
    b = 2 * jnp.arcsinh(r / 2)
    return network(u * _per_image(jnp.exp(-b / 2)), network.timestep(time_at(b)))[..., : u.shape[3]]


_CONTINUOUS: dict[str, Callable[[Any, Images, PerImage], Images]] = {
    "edm": lambda network, u, r: network.noise(u, r),
    "ve": _ve_noise,
    "sub-vp": _sub_vp_noise,
}


def predict_noise(
    network: Any, schedule: Schedule, x: Images, s: PerImage, timestep: Callable[[Array], Array]
) -> tuple[Images, Images | None]:
    """Return the noise ε at time s, and the network's output that encodes a learned variance, or None.

    A learned variance is valid only if the network was trained on the samplers' own noise levels. In that case the
    network's time input is `timestep(s)`.
    """
    alpha, deviation, channels = jnp.exp(-integrated_beta(s) / 2), sigma(s), x.shape[3]
    if schedule.name in _CONTINUOUS:
        return _CONTINUOUS[schedule.name](network, x / _per_image(alpha), deviation / alpha), None
    if schedule.is_the_samplers:
        output = network(x, timestep(s))
    else:
        output = network(x, schedule.index_at(deviation / alpha) * network.time_per_index(schedule.steps))
    code = output[..., channels:] if schedule.is_the_samplers and output.shape[3] > channels else None
    predicted = output[..., :channels]
    if schedule.prediction == "v":
        return _per_image(deviation) * x + _per_image(alpha) * predicted, code
    if schedule.prediction == "x0":
        return (x - _per_image(alpha) * predicted) / _per_image(deviation), code
    return predicted, code
