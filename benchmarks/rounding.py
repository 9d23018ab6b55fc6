"""Storing weights in few bytes: exactly, or rounded to a grid that follows the size of each output channel."""

import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]
Shapes = Mapping[str, Sequence[int]]

LEVELS = 192
"""The grid's steps in a channel's root mean square. The relative L2 error is 1 / (LEVELS √12), and each halving of it
costs one more bit a weight. `ddpm-cifar10` then leaves room in 64 MiB for all else that travels."""
_LOW_BITS = 7
"""The bits of a level that go into its low byte. The high byte then has enough values for a tight Huffman code."""
_LARGEST = np.iinfo(np.int16).max >> (8 - _LOW_BITS)


def _deflated(values: np.ndarray) -> np.ndarray:
    """Each byte position is coded by itself, since only the high bytes are predictable. No run of bytes repeats."""
    deflate, parts = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY), []
    for plane in values.astype(values.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, values.itemsize).T:
        parts += [deflate.compress(plane.tobytes()), deflate.flush(zlib.Z_FULL_FLUSH)]
    return np.frombuffer(b"".join([*parts, deflate.flush()]), np.uint8)


def _inflated(stored: np.ndarray, dtype: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(stored.tobytes()), np.uint8).reshape(np.dtype(dtype).itemsize, -1)
    return planes.T.copy().view(dtype).ravel()


def encode(weights: Arrays, *, rounds: bool) -> Arrays:
    """Two arrays of bytes for float32 weights. With `rounds`, kernels are rounded, and biases and norms stay exact."""
    floats, integers = [np.zeros(0, np.float32)], [np.zeros(0, np.int16)]
    for array in weights.values():
        if not rounds or array.ndim < 2:
            floats.append(array.ravel())
            continue
        columns = array.reshape(-1, array.shape[-1]).astype(np.float64)
        steps = np.maximum(np.sqrt(np.square(columns).mean(0)) / LEVELS, np.abs(columns).max(0) / _LARGEST)
        steps = np.maximum(steps, np.finfo(np.float32).tiny).astype(np.float32)
        floats.append(steps)
        high, low = np.divmod(np.rint(columns / steps).astype(np.int16).ravel(), 2**_LOW_BITS)
        integers.append(256 * high + low)
    return {"floats": _deflated(np.concatenate(floats)), "integers": _deflated(np.concatenate(integers))}


def decode(stored: Arrays, shapes: Shapes) -> Arrays:
    """The weights that `encode` stored. `shapes` are theirs, in their order."""
    floats, integers = _inflated(stored["floats"], "<f4"), _inflated(stored["integers"], "<i2")
    high, low = np.divmod(integers, 256)
    integers, rounds, weights = 2**_LOW_BITS * high + low, bool(integers.size), {}
    for name, shape in shapes.items():
        if rounds and len(shape) >= 2:
            steps, floats = np.split(floats, [shape[-1]])
            levels, integers = np.split(integers, [math.prod(shape)])
            weights[name] = levels.reshape(shape) * steps
        else:
            values, floats = np.split(floats, [math.prod(shape)])
            weights[name] = values.reshape(shape)
    return weights
