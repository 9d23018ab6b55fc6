"""Images with their labels and ids, which are checked once when they are loaded."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxpure.data.cropping import Cropped
from jaxpure.data.limits import check_expansion, check_side
from jaxpure.errors import InputError
from jaxpure.protocols import Sides

_ROUNDING = 1e-5
_MOST_CHANNELS = 4
"""An axis that is this short is more likely the channels of a single or a flattened image than a side."""


def class_numbers(name: str, labels: np.ndarray, count: int) -> Int[np.ndarray, " n"]:
    """Check that the labels of `count` images are class numbers or one-hot rows, and return the numbers."""
    if labels.dtype.kind not in "uifb":
        raise InputError(
            f"The labels of {name} must be integer class numbers from 0, not values of type {labels.dtype}."
        )
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"The labels of {name} have {labels.shape[1]} columns, but are not one-hot.")
        labels = labels.argmax(1)
    if labels.size != count:
        raise InputError(f"{name} has {count} images but {labels.size} labels.")
    if not (np.all((labels >= 0) & (labels < np.float64(2**31))) and np.all(labels % 1 == 0)):
        raise InputError(f"The labels of {name} must be integer class numbers from 0.")
    return labels.reshape(-1).astype(np.int32)


def _channels_last(name: str, images: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Convert NHWC, NCHW, or grey NHW images to NHWC."""
    shape = images.shape
    if len(shape) == 3 and shape[0] == 3 and (labels is None or labels.size == 1):
        raise InputError(
            f"{name} has the shape {shape}, which could be one RGB image or three grey images. Add a fourth axis, for "
            "the batch or for the channel."
        )
    layouts = [images[..., None]] if len(shape) == 3 else [images, np.moveaxis(images, 1, 3)] if len(shape) == 4 else []
    for turned in layouts:
        _, height, width, channels = turned.shape
        if channels in (1, 3) and (height == width or min(height, width) > _MOST_CHANNELS):
            return turned
    raise InputError(
        f"{name} has the shape {shape}, which is not a batch of RGB or grey images in NHWC, NCHW or NHW layout."
    )


def is_grey(images: Shaped[np.ndarray, "n h w channels"]) -> bool:
    """Whether the images have one channel, or three equal channels, as grey image files do after reading."""
    return all((image == image[..., :1]).all() for image in images)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Images with their labels and ids. The `images` are uint8, or float32 in [0, 1].

    An image's id is its position in the whole source, and determines its noise. The images of a whole source may be a
    lazy `Cropped` array, but those of any selection from it are a NumPy array.
    """

    name: str
    images: Shaped[np.ndarray, "n h w channels"]
    labels: Int[np.ndarray, " n"] | None
    ids: Int[np.ndarray, " n"]
    class_names: tuple[str, ...] | None = None
    """The name of each label, where the source gives names."""
    class_folders: Mapping[int, str] | None = None
    """For a source with one folder for each class, the folder of each label."""
    by_class: Int[np.ndarray, " n"] | None = None
    """For a whole source of image files, the rows sorted by class and then by file name."""
    files: Shaped[np.ndarray, " n"] | None = None
    """Each image's path relative to the source's folder, if the source has file names."""

    @classmethod
    def from_arrays(
        cls, name: str, images: np.ndarray, labels: np.ndarray | None = None, class_names: tuple[str, ...] | None = None
    ) -> "Dataset":
        """Build a data set from grey or RGB images: integers in 0..255 or floats in [0, 1]. Labels may be one-hot."""
        if images.size == 0:
            raise InputError(f"{name} does not contain any images.")
        images = _channels_last(name, images, labels)
        check_side(name, max(images.shape[1:3]))
        if images.dtype.kind not in "uif":
            raise InputError(f"{name} has pixels of type {images.dtype}, but pixels must be integers or floats.")
        kind, top = ("floats", 1) if images.dtype.kind == "f" else ("integers", 255)
        low, high = float(images.min()), float(images.max())
        if not (low >= -_ROUNDING and high <= top + _ROUNDING):
            raise InputError(
                f"{name} has pixel values from {low:g} to {high:g}, but pixels that are {kind} must lie in [0, "
                f"{top}]. Rescale the images to that range."
            )
        labels = None if labels is None else class_numbers(name, labels, len(images))
        images = images.astype(np.float32 if top == 1 else np.uint8, copy=False)
        images = images.clip(0, top) if low < 0 or high > top else images
        return cls(name, images, labels, np.arange(len(images), dtype=np.int32), class_names)

    @classmethod
    def on_demand(
        cls,
        name: str,
        images: Cropped,
        labels: Int[np.ndarray, " n"] | None,
        class_names: tuple[str, ...] | None = None,
    ) -> "Dataset":
        """Build a data set that is too large for memory, of which only the selected images are read."""
        labels = None if labels is None else labels.astype(np.int32)
        return cls(name, cast(np.ndarray, images), labels, np.arange(len(images), dtype=np.int32), class_names)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "Dataset":
        labels = None if self.labels is None else self.labels[rows]
        files = None if self.files is None else self.files[rows]
        return dataclasses.replace(
            self, images=self.images[rows], labels=labels, ids=self.ids[rows], by_class=None, files=files
        )

    @property
    def sides(self) -> Sides:
        """The height and the width of each image."""
        return self.images.shape[1], self.images.shape[2]

    @property
    def image_size(self) -> int:
        """The longer side of each image."""
        return max(self.sides)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image: (height, width, channels)."""
        return self.images.shape[1:]

    @property
    def channels(self) -> int:
        """The number of channels, which is 1 or 3."""
        return self.images.shape[3]

    def with_channels(self, channels: int) -> "Dataset":
        """Return the data set with that many channels. The number can change only if the images are grey."""
        if self.channels == channels:
            return self
        check_expansion("Repeating the grey images' channel", self.images[..., 0].nbytes * channels)
        return dataclasses.replace(self, images=np.repeat(self.images[..., :1], channels, 3))

    def floats(self) -> Float[np.ndarray, "n h w channels"]:
        """The images as float32 in [0, 1]."""
        return self.images / np.float32(255) if self.images.dtype == np.uint8 else self.images

    def require_labels(self) -> Int[np.ndarray, " n"]:
        """Return the labels, or raise an error that says how to provide them."""
        if self.labels is None:
            raise InputError(
                f"{self.name} does not have labels. Give a file of labels with --labels, add an array named 'labels' "
                "to an .npz file, name a table's column with --label-column, or put each class in its own subfolder."
            )
        return self.labels

    def select(
        self,
        count: int | None,
        offset: int = 0,
        subset_seed: int | None = None,
        classes: Sequence[int] | None = None,
        *,
        by_class: bool = False,
    ) -> "Dataset":
        """Select `count` images from `offset`, in the source's order or in that of DiffPure's random subset.

        `RandomState(seed).choice(n, k, replace=False)` returns the first k entries of the permutation used here, so a
        larger count extends a smaller one. With `classes`, the images of other classes are not counted. With
        `by_class`, the subset indexes image files in the order in which torchvision lists them.
        """
        rows = (
            np.arange(len(self)) if subset_seed is None else np.random.RandomState(subset_seed).permutation(len(self))
        )
        if by_class and self.by_class is not None:
            rows = self.by_class[rows]
        if classes:
            for missing in sorted(set(classes) - set(self.require_labels())):
                raise InputError(f"{self.name} does not have any image of class {missing}. Leave it out of --classes.")
            rows = rows[np.isin(self.require_labels()[rows], classes)]
        stop = len(rows) if count is None else offset + count
        if not offset < stop <= len(rows):
            held = f"{len(rows)} images" + (" of those classes" if classes else "")
            wanted = "start" if count is None else f"select {count}"
            raise InputError(
                f"{self.name} has {held}, which is too few to {wanted} from offset {offset}. Lower --images or "
                "--offset."
            )
        return self[offset:stop] if subset_seed is None and not (classes or by_class) else self[rows[offset:stop]]

    def digest(self) -> str:
        """A SHA-256 of the pixels and labels, which does not depend on the file that they came from."""
        pixels = (
            self.images.fingerprint() if isinstance(self.images, Cropped) else np.ascontiguousarray(self.images).data
        )
        digest = hashlib.sha256(pixels)
        digest.update(b"" if self.labels is None else self.labels.tobytes())
        return digest.hexdigest()
