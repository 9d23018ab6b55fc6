"""Loading a data set as NumPy arrays: `jaxpure.load_data`."""

import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxpure.data import loading
from jaxpure.errors import choose
from jaxpure.inputs.settings import ImageCount, InputSettings

Source = str | os.PathLike[str]


def load_data(
    source: Source = "cifar10",
    images: int | None = None,
    *,
    split: str = "test",
    offset: int = 0,
    subset_seed: int | None = None,
    classes: Sequence[int] | None = None,
    crop: int | None = None,
    labels: Source | None = None,
    label_column: str | int | None = None,
    first_label: int | None = None,
) -> tuple[Float[np.ndarray, "images h w c"], Int[np.ndarray, " images"] | None]:
    """Load images and their labels as NumPy arrays.

    The keyword arguments other than `split` have the meaning of the command-line flags of the same names.

    Args:
        source: Anything that `--data` accepts: the name of a data set, such as `"cifar10"`, or the path of a file or a
            folder.
        images: The number of images to load, starting at `offset`. By default, all of them are loaded.
        split: `"test"` or `"train"`, for a source that has splits.
        offset: The index of the first image.
        subset_seed: If given, the images are taken in the order of DiffPure's random subset with this seed.
        classes: If given, only the images of these classes are loaded. They keep their labels.
        crop: If given, the images are resized and their centre is cropped to this many pixels a side.
        labels: A file that holds the labels: `.npy`, `.pt`, or a table as text.
        label_column: The column that holds the labels, by its heading or by its number, counted from 1.
        first_label: The number of the first class in the source's labels, 0 or 1. The returned labels count from 0.

    Returns:
        The images, as floats in [0, 1] of shape `(images, height, width, channels)`, and their integer labels, of shape
        `(images,)`. The labels are None if the source has no labels.

    Raises:
        InputError: If the source cannot be read, or if it holds fewer images than were requested.

    Examples:
        >>> import jaxpure
        >>> images, labels = jaxpure.load_data("demo-images", 4)
        >>> images.shape, labels.shape
        ((4, 32, 32, 3), (4,))
    """
    count = None if images is None else ImageCount(images=images).images
    checked = InputSettings(
        offset=offset,
        subset_seed=subset_seed,
        classes=classes,  # type: ignore[arg-type]
        crop=crop,
        labels=os.fspath(labels) if labels else None,
        label_column=None if label_column is None else str(label_column),
        first_label=first_label,
    )
    split = choose("split", split, ("test", "train"))
    whole = loading.load_data(
        os.fspath(source), split, checked.crop, checked.labels, checked.label_column, checked.first_label
    )
    data = whole.select(count, checked.offset, checked.subset_seed, checked.classes)
    # If all images are in one class folder, their label could only be found from a classifier's class names.
    is_unlabelled = data.labels is None or (data.class_folders is not None and len(data.class_names or ()) == 1)
    return np.array(data.floats()), None if is_unlabelled else np.array(data.labels)
