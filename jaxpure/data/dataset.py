"""Images with their labels and ids, checked once on the way in."""

import dataclasses
import hashlib
from typing import cast

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxpure.data.cropping import Cropped
from jaxpure.data.limits import check_side
from jaxpure.errors import InputError


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`images` are uint8, or float32 in [0, 1]. An id is a position in the whole source; it addresses noise.

    The images of a whole source may be `Cropped`; those of any selection from it are an array.
    """

    name: str
    images: Shaped[np.ndarray, "n size size 3"]
    labels: Int[np.ndarray, " n"] | None
    ids: Int[np.ndarray, " n"]

    @classmethod
    def from_arrays(cls, name: str, images: np.ndarray, labels: np.ndarray | None = None) -> "Dataset":
        """Accept NHWC or NCHW square RGB images, as integers in 0..255 or floats in [0, 1]."""
        if images.size == 0:
            raise InputError(f"{name} holds no images.")
        if images.ndim == 4 and images.shape[1] == 3 and images.shape[3] != 3:
            images = images.transpose(0, 2, 3, 1)
        if images.ndim != 4 or images.shape[3] != 3 or images.shape[1] != images.shape[2]:
            raise InputError(f"{name} holds shape {images.shape}, not square RGB images as NHWC or NCHW.")
        check_side(name, images.shape[1])
        if images.dtype.kind not in "uif":
            raise InputError(f"{name} holds images of type {images.dtype}, not numbers.")
        kind, top = ("floats", 1) if images.dtype.kind == "f" else ("integers", 255)
        low, high = images.min(), images.max()
        if not (low >= 0 and high <= top):
            raise InputError(f"{name} holds {kind} from {low:g} to {high:g}; {kind} must lie in [0, {top}].")
        if labels is not None:
            labels = labels.reshape(-1)
            if len(labels) != len(images):
                raise InputError(f"{name} holds {len(images)} images but {len(labels)} labels.")
            if labels.dtype.kind not in "uif" or not np.all((labels >= 0) & (labels < 2**31) & (labels % 1 == 0)):
                raise InputError(f"The labels of {name} must be whole class numbers from 0.")
            labels = labels.astype(np.int32)
        images = images.astype(np.float32 if top == 1 else np.uint8, copy=False)
        return cls(name, images, labels, np.arange(len(images), dtype=np.int32))

    @classmethod
    def on_demand(cls, name: str, images: Cropped, labels: Int[np.ndarray, " n"] | None) -> "Dataset":
        """A source too large to hold, of which only the selected pictures are read."""
        labels = None if labels is None else labels.astype(np.int32)
        return cls(name, cast(np.ndarray, images), labels, np.arange(len(images), dtype=np.int32))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "Dataset":
        return Dataset(self.name, self.images[rows], None if self.labels is None else self.labels[rows], self.ids[rows])

    @property
    def image_size(self) -> int:
        """The side of each image."""
        return self.images.shape[1]

    def floats(self) -> Float[np.ndarray, "n size size 3"]:
        """The images as float32 in [0, 1]."""
        return self.images / np.float32(255) if self.images.dtype == np.uint8 else self.images

    def require_labels(self) -> Int[np.ndarray, " n"]:
        """The labels, or an error that says how to give them."""
        if self.labels is None:
            raise InputError(f"{self.name} has no labels. Add a 'labels' array, or use one subfolder per class.")
        return self.labels

    def select(self, count: int | None, offset: int = 0, subset_seed: int | None = None) -> "Dataset":
        """`count` images from `offset`, in the source's order or in that of DiffPure's random subset.

        `RandomState(seed).choice(n, k, replace=False)` is the first k of this permutation, so a larger count
        extends a smaller one.
        """
        stop = len(self) if count is None else offset + count
        if not offset < stop <= len(self):
            raise InputError(
                f"{self.name} holds {len(self)} images, too few for {count} from offset {offset}. Lower --images."
            )
        if subset_seed is None:
            return self[offset:stop]
        return self[np.random.RandomState(subset_seed).permutation(len(self))[offset:stop]]

    def digest(self) -> str:
        """A SHA-256 of pixels and labels, the same whichever file they came from."""
        pixels = (
            self.images.fingerprint() if isinstance(self.images, Cropped) else np.ascontiguousarray(self.images).data
        )
        digest = hashlib.sha256(pixels)
        digest.update(b"" if self.labels is None else self.labels.tobytes())
        return digest.hexdigest()
