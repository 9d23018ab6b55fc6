"""Large sets of images of any size, of which only the selected images are read and cropped."""

import dataclasses
import hashlib
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from jaxpure.data.limits import check_expansion
from jaxpure.data.pictures import as_picture
from jaxpure.errors import InputError


@dataclasses.dataclass(frozen=True)
class Cropping:
    """A preprocessing that scales an image's short side to `scaled` and keeps the centre square of side `size`.

    The defaults are ImageNet's standard preprocessing. The `mode` "squash" scales both sides to `scaled`. An offset of
    half a pixel is rounded to even, as in torchvision, or down with `rounds_down`, as in transformers.
    """

    size: int = 224
    scaled: int = 256
    interpolation: str = "bilinear"
    mode: str = "center"
    rounds_down: bool = False

    def __call__(self, pixels: UInt8[np.ndarray, "h w c"], size: int) -> UInt8[np.ndarray, "size size c"]:
        """Crop to any size, with the same ratio of scaling to cropping. An image of that size is left unchanged."""
        if pixels.shape[:2] == (size, size):
            return pixels
        resampling = Image.Resampling.__members__.get(self.interpolation.upper())
        if self.mode not in ("center", "squash") or self.scaled < self.size or resampling is None:
            raise InputError(
                f"The classifier specifies an image preprocessing that jaxpure does not support ({self}). Preprocess "
                f"the images to {size}x{size} with the classifier's own library first."
            )
        short, sides = size * self.scaled // self.size, pixels.shape[:2]
        height, width = (short if self.mode == "squash" else int(short * side / min(sides)) for side in sides)
        top, left = ((math.floor if self.rounds_down else round)((side - size) / 2) for side in (height, width))
        # Only the kept part is computed, so that scaling a very thin image cannot exhaust the memory.
        across, down = sides[1] / width, sides[0] / height
        box = (left * across, top * down, (left + size) * across, (top + size) * down)
        return np.asarray(as_picture(pixels).resize((size, size), resampling, box)).reshape(size, size, -1)


@dataclasses.dataclass(frozen=True)
class Cropped:
    """A lazy array of `count` images. `read` returns one image, and `identity` identifies the set."""

    read: Callable[[int], UInt8[np.ndarray, "h w c"]]
    count: int
    size: int
    identity: str
    channels: int = 3
    cropping: Cropping = Cropping()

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
            image[...] = self.cropping(self.read(int(row)), self.size)
        return images

    def fingerprint(self) -> bytes:
        """A hash that identifies the images without reading any of them."""
        cropping = "" if self.cropping == Cropping() else f" {dataclasses.astuple(self.cropping)}"
        return hashlib.sha256(f"{self.identity} {self.size}{cropping}".encode(errors="replace")).digest()
