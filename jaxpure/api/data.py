"""`jaxpure.load_data`."""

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
    """Return NHWC floats in [0, 1] and their labels, or None if there are none: the first `images`, or all.

    `source` is whatever `--data` takes, and `split` is "test" or "train". The other keywords are as the flags.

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
    # Only a classifier's class names could say which label the pictures of one named folder have.
    is_unlabelled = data.labels is None or (data.class_folders is not None and len(data.class_names or ()) == 1)
    return np.array(data.floats()), None if is_unlabelled else np.array(data.labels)
