"""Large sets of pictures of any size, read and cropped only when some are selected."""

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from jaxpure.data.limits import check_expansion
from jaxpure.data.pictures import as_picture

_CROPPED_SHARE = 0.875


def centre_crop(pixels: UInt8[np.ndarray, "h w c"], size: int) -> UInt8[np.ndarray, "size size c"]:
    """ImageNet's preprocessing: the short side to size / 0.875 (256 for 224), bilinearly, then the centre.

    A picture that has the size already is taken as it is.
    """
    if pixels.shape[:2] == (size, size):
        return pixels
    short = int(size / _CROPPED_SHARE)
    height, width = (int(short * side / min(pixels.shape[:2])) for side in pixels.shape[:2])
    top, left = (round((side - size) / 2) for side in (height, width))
    # Only the kept part is computed, so that a thin picture cannot swell past the memory.
    across, down = pixels.shape[1] / width, pixels.shape[0] / height
    box = (left * across, top * down, (left + size) * across, (top + size) * down)
    picture = as_picture(pixels).resize((size, size), Image.Resampling.BILINEAR, box)
    return np.asarray(picture).reshape(size, size, -1)


@dataclasses.dataclass(frozen=True)
class Cropped:
    """A lazy array of `count` images. `read` returns one picture, and `identity` identifies the set."""

    read: Callable[[int], UInt8[np.ndarray, "h w c"]]
    count: int
    size: int
    identity: str
    channels: int = 3

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the array of all cropped images."""
        return self.count, self.size, self.size, self.channels

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice | np.ndarray) -> UInt8[np.ndarray, "n size size c"]:
        chosen = np.arange(self.count)[rows]
        check_expansion(f"A selection of {len(chosen):,} images", len(chosen) * self.size**2 * self.channels)
        images = np.empty((len(chosen), *self.shape[1:]), np.uint8)
        for image, row in zip(images, chosen, strict=True):
            image[...] = centre_crop(self.read(int(row)), self.size)
        return images

    def fingerprint(self) -> bytes:
        """A hash that identifies the images without reading any picture."""
        return hashlib.sha256(f"{self.identity} {self.size}".encode(errors="replace")).digest()
