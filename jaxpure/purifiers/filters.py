"""Linear filters that act on rows and columns separately, as small matrices."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxpure.protocols import Images

Matrix = Float[np.ndarray, "out in"]


def _separably(x: Images, rows: Matrix, columns: Matrix) -> Images:
    rows, columns = rows.astype(x.dtype), columns.astype(x.dtype)
    return jnp.einsum("ih,nhwc,jw->nijc", rows, x, columns, precision=jax.lax.Precision.HIGHEST)


def _mirrored(weights: Matrix, positions: np.ndarray, size: int) -> Matrix:
    """Fold weights on positions outside 0..size - 1 back inside, by mirroring at the borders."""
    folded = positions % (2 * size)
    return weights @ np.eye(size)[np.minimum(folded, 2 * size - 1 - folded)]


def _bicubic(size: int, to: int) -> Matrix:
    """The bicubic resizing matrix: Keys's kernel with a = -0.5, widened against aliasing when it shrinks."""
    width = max(1.0, size / to)
    positions = np.arange(-2 * round(width) - 2, size + 2 * round(width) + 2)
    d = np.abs((np.arange(to)[:, None] + 0.5) * size / to - 0.5 - positions) / width
    weights = np.where(d <= 1, (1.5 * d - 2.5) * d**2 + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))
    return _mirrored(weights / weights.sum(1, keepdims=True), positions, size)


def low_pass(x: Images, factor: int) -> Images:
    """Shrink by `factor` and enlarge back, bicubically, with mirrored borders."""
    sides = [(side, max(1, round(side / factor))) for side in x.shape[1:3]]
    return _separably(x, *(_bicubic(small, side) @ _bicubic(side, small) for side, small in sides))


def gaussian(x: Images, sigma: float, radius: int, *, mirrored: bool) -> Images:
    """Blur with a window of 2 `radius` + 1 pixels. The image is padded by reflection if `mirrored`, or with zeros."""

    def matrix(size: int) -> Matrix:
        positions = np.arange(-radius, size + radius)
        d = np.arange(size)[:, None] - positions
        weights = np.exp(-0.5 * (d / sigma) ** 2) * (np.abs(d) <= radius)
        weights /= weights.sum(1, keepdims=True)
        return _mirrored(weights, positions, size) if mirrored else weights[:, radius : radius + size]

    return _separably(x, *map(matrix, x.shape[1:3]))
