"""The variance-preserving schedule of Song et al. 2021 on a grid of 1,000 steps, with s = t / 1000."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxpure.diffusion.levels import STEPS

BETA_MIN, BETA_MAX = 0.1, 20.0

ALPHA_BAR = np.concatenate([[1.0], np.cumprod(1 - np.linspace(BETA_MIN, BETA_MAX, STEPS) / STEPS)])
"""DDPM's discrete signal variance: `ALPHA_BAR[t]` after t forward steps."""

LOG_ALPHA_BAR = np.log(ALPHA_BAR)

_Time = TypeVar("_Time", float, Array)


def beta(s: _Time) -> _Time:
    """β(s), the rate at which noise is added."""
    return BETA_MIN + (BETA_MAX - BETA_MIN) * s


def integrated_beta(s: _Time) -> _Time:
    """B(s) = ∫β from 0 to s. The signal's variance is exp(-B) and the noise's 1 - exp(-B)."""
    return BETA_MIN * s + (BETA_MAX - BETA_MIN) / 2 * s * s


def time_at(b: Array) -> Array:
    """The s at which B(s) = b."""
    return 2 * b / (BETA_MIN + jnp.sqrt(BETA_MIN**2 + 2 * (BETA_MAX - BETA_MIN) * b))


def sigma(s: Array) -> Array:
    """The noise's standard deviation; `expm1` keeps it accurate at small s."""
    return jnp.sqrt(-jnp.expm1(-integrated_beta(s)))


def clean_estimate(x: Array, psi: Array, s: Array) -> Array:
    """The mean of x₀ given the state x at time s and the score ψ there: (x + σ² ψ) / α."""
    return (x + sigma(s) ** 2 * psi) * jnp.exp(integrated_beta(s) / 2)


def log_alpha_bar(level: ArrayLike, like: Array) -> Array:
    """log ᾱ at discrete levels, in the type of `like`."""
    # A copy each time: JAX remembers an array's type from its first use, whether or not float64 was on then.
    return jnp.asarray(LOG_ALPHA_BAR.astype(like.dtype))[level]


def at_level(u: Array, level: ArrayLike, z: Array) -> Array:
    """√ᾱ u + √(1 - ᾱ) z: the states u noised to a discrete level, which broadcasts against them."""
    log_signal = log_alpha_bar(level, u)
    return jnp.exp(log_signal / 2) * u + jnp.sqrt(-jnp.expm1(log_signal)) * z
