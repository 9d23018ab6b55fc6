"""Reading image files as RGB arrays."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps

from jaxpure.data.limits import check_expansion, check_side
from jaxpure.errors import InputError

MAX_PIXELS = 64_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
"""The suffixes of the files that torchvision's ImageFolder reads."""
FORMAT_NAMES = "PNG, JPEG, BMP, WebP, TIFF, PPM or PGM"
_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "PPM")


class EncodedPicture(io.BytesIO):
    """The content of an image file, with a description that identifies it in messages."""

    def __init__(self, content: bytes, description: str) -> None:
        super().__init__(content)
        self._description = description

    def __repr__(self) -> str:
        return self._description


@contextlib.contextmanager
def _opened(path: Path | IO[bytes]) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            if picture.mode == "F" or (picture.mode, picture.format) == ("I", "TIFF"):
                raise InputError(f"{path} has 32-bit pixels, whose range is not known. Save it with 8 or 16 bits.")
            yield picture
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a {FORMAT_NAMES} image ({error}).") from None


def read_picture(path: Path | IO[bytes], size: int | None = None) -> UInt8[np.ndarray, "h w 3"]:
    """Read an image as a viewer shows it: upright, on white, in 8 bits. `size` crops a square and scales it."""
    with _opened(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
            picture = Image.fromarray(to_bytes(np.asarray(picture) / 65535))
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC) if size else picture)


def stack_pictures(
    source: object,
    count: int,
    file_of: Callable[[int], Path | IO[bytes]],
    advice: str = ("Give --crop to scale and crop them to one size."),
) -> UInt8[np.ndarray, "count h w 3"]:
    """Read images of one size into an array. The size limits are checked using the first image."""
    first = read_picture(file_of(0))
    check_side(source, max(first.shape[:2]))
    check_expansion(source, first.nbytes * count)
    images = np.empty((count, *first.shape), np.uint8)
    for row in range(count):
        picture = read_picture(file_of(row))
        if picture.shape != first.shape:
            sizes = [f"{pixels.shape[1]}x{pixels.shape[0]}" for pixels in (picture, first)]
            raise InputError(
                f"{file_of(row)} is {sizes[0]} but {file_of(0)} is {sizes[1]}, and all images of a data set must have "
                f"the same size. {advice}"
            )
        images[row] = picture
    return images


def as_picture(pixels: UInt8[np.ndarray, "h w channels"]) -> Image.Image:
    """Convert the pixels to a Pillow image in mode L or RGB."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_bytes(images: Float[np.ndarray, "..."]) -> UInt8[np.ndarray, "..."]:
    """Round values in [0, 1] to 8-bit integers."""
    return np.round(np.clip(images, 0, 1) * 255).astype(np.uint8)
