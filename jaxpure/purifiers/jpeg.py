"""What JPEG compression does to an image, computed on the device: 4:2:0 chroma and quantised 8x8 cosine transforms."""

import dataclasses
import io
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float
from PIL import Image

from jaxpure.contracts.arguments import checks_arguments
from jaxpure.protocols import Images, Keys, Purify, Score, static
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import Range, setting

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YCBCR = np.stack([_LUMA, (np.eye(3)[2] - _LUMA) / 1.772, (np.eye(3)[0] - _LUMA) / 1.402], axis=1)
_OFFSET = np.array([0, 128, 128])
_EXACT = jax.lax.Precision.HIGHEST


def _step_sizes(quality: int) -> np.ndarray:
    """Pillow's quantisation tables for luma and chroma."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.reshape(list(Image.open(file).quantization.values()), (2, 8, 1, 8, 1))  # type: ignore[attr-defined]


def _bytes(x: Array, biases: tuple[float, ...] = (0.5,)) -> Array:
    """Round to 8 bits. `biases` alternate along a row, as libjpeg rounds ties down and up in turn."""
    return jnp.floor(x + np.resize(biases, x.shape[2]).astype(x.dtype)[:, None]).clip(0, 255)


def _quantised(planes: Float[Array, "batch h w c"], steps: np.ndarray) -> Float[Array, "batch h w c"]:
    count, height, width, channels = planes.shape
    cosines = scipy.fft.dct(np.eye(8), norm="ortho", axis=0).astype(planes.dtype)
    blocks = planes.reshape(count, height // 8, 8, width // 8, 8, channels) - 128
    eighths = (8 * jnp.einsum("ui,vj,nyixjc->nyuxvc", cosines, cosines, blocks, precision=_EXACT)).round()
    # Ties round away from zero. A product with `sign` would spoil the straight-through gradient.
    signs = jnp.where(eighths < 0, -1, 1)
    spectrum = signs * ((signs * eighths + 4 * steps) // (8 * steps)) * steps
    blocks = jnp.einsum("ui,vj,nyuxvc->nyixjc", cosines, cosines, spectrum, precision=_EXACT)
    return _bytes(blocks.reshape(planes.shape) + 128)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JPEG:
    """JPEG compression as a purifier. It is piecewise constant, so its exact gradient is zero."""

    quality: int = static()

    random, network_calls = False, ()

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        (count, height, width, _), steps = x.shape, _step_sizes(self.quality)
        pixels = jnp.pad(_bytes(255 * x), ((0, 0), (0, -height % 16), (0, -width % 16), (0, 0)), "edge")
        if x.shape[3] == 1:
            return _quantised(pixels, steps[0])[:, :height, :width] / 255
        planes = _bytes(jnp.matmul(pixels, _TO_YCBCR.astype(x.dtype), precision=_EXACT) + _OFFSET)
        luma, chroma = _quantised(planes[..., :1], steps[0]), planes[..., 1:]
        chroma = _bytes(chroma.reshape(count, pixels.shape[1] // 2, 2, -1, 2, 2).mean((2, 4)), (1 / 4, 2 / 4))
        chroma = _quantised(chroma, steps[1])[:, : (height + 1) // 2, : (width + 1) // 2]
        chroma = jax.image.resize(chroma, (count, 2 * chroma.shape[1], 2 * chroma.shape[2], 2), "linear")
        chroma = _bytes(chroma, (8 / 16, 7 / 16))
        planes = jnp.concatenate([part[:, :height, :width] for part in (luma, chroma)], axis=3) - _OFFSET
        return _bytes(jnp.matmul(planes, np.linalg.inv(_TO_YCBCR).astype(x.dtype), precision=_EXACT)) / 255


@dataclasses.dataclass(kw_only=True)
class JPEGOptions(PurifierOptions):
    """Applies JPEG compression, as a baseline"""

    quality: int = setting(
        50, "The JPEG quality on Pillow's scale, from 1 (strongest compression) to 100.", within=Range(1, 100)
    )

    def make(self, score: Score | None, network: Any) -> Purify:
        return JPEG(self.quality)
