"""Probes, which identify a user's function by its outputs on fixed inputs.

Run folders store these outputs, so the inputs and the digest are part of their format.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxpure.contracts.channels import usual_channels
from jaxpure.devices.memory import out_of_memory
from jaxpure.diffusion.noise import image_keys
from jaxpure.protocols import Role, Sides

_CONTRASTS = (0.5, 0.3, 0.1, 0.02)
_TIMES = (0.002, 0.03, 0.1, 0.2, 0.4, 0.9)
_SUMS = 32
_GRADIENT_TIME = 0.1
_ROUNDING, _ROUNDING_ACROSS_DEVICES = 1e-4, 2e-2
_GRADIENT_ROUNDING = 2e-2
"""Rounding can switch a ReLU, which moves a gradient far more than an output."""


def probe_images(height: int, width: int, channels: int) -> Float[np.ndarray, "4 height width channels"]:
    """Fixed images of coloured waves, each with less noise than the one before."""
    random, down, across = np.random.RandomState(0), np.linspace(0, 1, height), np.linspace(0, 1, width)
    rows, columns, phases = random.uniform(-7, 7, (3, len(_CONTRASTS), 1, 1, 3))
    waves = np.sin(rows * down[:, None, None] + columns * across[:, None] + phases)
    noise = random.uniform(-1, 1, waves.shape) * np.reshape(_CONTRASTS, (-1, 1, 1, 1))
    return (0.5 + 0.4 * waves + noise).clip(0, 1)[..., :channels].astype(np.float32)


def _digest(output: Any) -> list[float]:
    """Sum an output under random signs. Unlike hashes, two such digests lie about as far apart as their outputs do."""
    values = np.nan_to_num(np.asarray(output, np.float64).ravel(), nan=0, posinf=0, neginf=0)
    signed = values * np.random.RandomState(0).choice([-1, 1], len(values))
    return [float(f"{total:.7g}") for total in np.bincount(np.arange(len(values)) % _SUMS, signed)]


def as_probe(outputs: Iterable[Any], **facts: Any) -> dict[str, Any]:
    """Build a probe from a digest of each output and the kind of device that computed them.

    A `tolerance` among the `facts` applies to later comparisons with this probe.
    """
    return {"device": jax.local_devices()[0].device_kind, "outputs": [_digest(output) for output in outputs], **facts}


def _call(role: Role, function: Callable[..., Any], x: Any, s: Any) -> jax.Array:
    if role == "purifier":
        return function(image_keys(0, np.arange(len(x))), x)
    return function(x, s) if role == "score" else function(x)


def _input(function: Callable[..., Any], role: Role, sides: Sides) -> np.ndarray:
    x = probe_images(*sides, usual_channels(function, role, sides))
    return 2 * x - 1 if role == "score" else x


def probe(function: Callable[..., Any], role: Role, sides: Sides) -> dict[str, Any]:
    """Probe the outputs of a score, classifier or purifier on images of that size."""
    x, call = _input(function, role, sides), jax.jit(functools.partial(_call, role))
    with jax.default_matmul_precision("highest"):
        return as_probe(call(function, x, np.float32(s)) for s in (_TIMES if role == "score" else _TIMES[:1]))


def gradient_probe(function: Callable[..., Any], role: Role, sides: Sides) -> dict[str, Any]:
    """Probe the gradient of a fixed weighted sum of the outputs. The probe is empty if there is no gradient."""

    def weighted_sum(x: jax.Array, function: Callable[..., Any]) -> jax.Array:
        output = _call(role, function, x, jnp.float32(_GRADIENT_TIME))
        return (output * np.random.RandomState(0).uniform(-1, 1, output.shape).astype(np.float32)).sum()

    try:
        with jax.default_matmul_precision("highest"):
            gradients = [np.asarray(jax.jit(jax.grad(weighted_sum))(_input(function, role, sides), function))]
    except Exception as error:  # JAX and PyTorch refuse a derivative with errors of many types.
        if out_of_memory(error):
            raise
        gradients = []
    return as_probe(gradients, tolerance=_GRADIENT_ROUNDING, finite=bool(np.isfinite(gradients).all()))


def probes_agree(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two probes differ by no more than rounding."""
    rounding = _ROUNDING if stored["device"] == now["device"] else _ROUNDING_ACROSS_DEVICES
    tolerance = max(rounding, stored.get("tolerance", 0))
    return len(stored["outputs"]) == len(now["outputs"]) and all(
        len(before) == len(after) and np.linalg.norm(np.subtract(after, before)) <= tolerance * np.linalg.norm(before)
        for before, after in zip(stored["outputs"], now["outputs"], strict=True)
    )
