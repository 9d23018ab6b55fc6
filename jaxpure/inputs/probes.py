"""Telling a user's function from an edited one, by its outputs on fixed inputs.

Run folders store these outputs, so the inputs and the digest are part of their format.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpure.contracts.channels import usual_channels
from jaxpure.diffusion.noise import image_keys
from jaxpure.protocols import Role

_CONTRASTS = (0.5, 0.3, 0.1, 0.02)
_TIMES = (0.002, 0.03, 0.1, 0.2, 0.4, 0.9)
_SUMS = 32
_ROUNDING, _ROUNDING_ACROSS_DEVICES = 1e-4, 2e-2


def _images(size: int, channels: int) -> np.ndarray:
    """Coloured waves under ever less noise."""
    random, across = np.random.RandomState(0), np.linspace(0, 1, size)
    rows, columns, phases = random.uniform(-7, 7, (3, len(_CONTRASTS), 1, 1, 3))
    waves = np.sin(rows * across[:, None, None] + columns * across[:, None] + phases)
    noise = random.uniform(-1, 1, waves.shape) * np.reshape(_CONTRASTS, (-1, 1, 1, 1))
    return (0.5 + 0.4 * waves + noise).clip(0, 1)[..., :channels].astype(np.float32)


def _digest(output: Any) -> list[float]:
    """Sums under random signs. Unlike hashes, two of these lie about as far apart as their outputs do."""
    values = np.nan_to_num(np.asarray(output, np.float64).ravel(), nan=0, posinf=0, neginf=0)
    signed = values * np.random.RandomState(0).choice([-1, 1], len(values))
    return [float(f"{total:.7g}") for total in np.bincount(np.arange(len(values)) % _SUMS, signed)]


def probe(function: Callable[..., Any], role: Role, size: int) -> dict[str, Any]:
    """A digest of each of the function's outputs, and the kind of device that gave them."""
    x = _images(size, usual_channels(function, role, size))
    call = jax.jit(lambda function, *arguments: function(*arguments))
    with jax.default_matmul_precision("highest"):
        if role == "score":
            outputs = [call(function, 2 * x - 1, np.float32(s)) for s in _TIMES]
        elif role == "purifier":
            outputs = [call(function, image_keys(0, np.arange(len(x))), x)]
        else:
            outputs = [call(function, x)]
    return {"device": jax.local_devices()[0].device_kind, "outputs": [_digest(output) for output in outputs]}


def probes_agree(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two results of `probe` differ by no more than rounding."""
    before, after = np.array(stored["outputs"]), np.array(now["outputs"])
    tolerance = _ROUNDING if stored["device"] == now["device"] else _ROUNDING_ACROSS_DEVICES
    if before.shape != after.shape:
        return False
    return bool(np.all(np.linalg.norm(after - before, axis=1) <= tolerance * np.linalg.norm(before, axis=1)))
