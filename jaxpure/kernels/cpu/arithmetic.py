"""The multiplications in the matrix products of the CPU kernel's calls, padding included. It follows the C++."""

import math
from collections.abc import Sequence

Shapes = Sequence[Sequence[int]]

_PANEL = 16
_TILE, _WINOGRAD_PLANES = 4, 36


def _padded(floats: int) -> int:
    return math.ceil(floats / _PANEL) * _PANEL


def _convolution(operands: Shapes, results: Shapes) -> int:
    """A 3x3 kernel costs a row in each of Winograd's products for every tile, and a 1x1 a row for every pixel."""
    (images, height, width, channels_in), kernel, *_ = operands
    tiles = math.ceil(height / _TILE) * math.ceil(width / _TILE)
    rows = _WINOGRAD_PLANES * tiles if kernel[0] == 3 else height * width
    return images * rows * _padded(channels_in) * _padded(results[0][3])


def _attention(operands: Shapes, results: Shapes) -> int:
    """Products whose columns are the keys, and products whose columns are a head's width. Only columns are padded.

    The forward pass has one of each. A derivative computes the softmax's input again, and has four more products.
    """
    (images, positions, *parts, width), change, *_ = operands
    heads = math.prod(parts) // 3
    is_tangent = math.prod(change) == math.prod(operands[0])
    by_keys, by_width = (3, 2) if is_tangent else (2, 3) if math.prod(change) else (1, 1)
    return images * heads * positions * (by_keys * width * _padded(positions) + by_width * positions * _padded(width))


MULTIPLICATIONS = {
    "jaxpure_forward": _convolution,
    "jaxpure_backward": _convolution,
    "jaxpure_attention": _attention,
    "jaxpure_layer_norm": lambda operands, results: 0,
    "jaxpure_slope": lambda operands, results: 0,
    "jaxpure_depthwise": lambda operands, results: 0,
}
"""For each handler, its count from the shapes of its operands and of its results."""
