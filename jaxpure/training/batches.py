"""The training images, and the batch of each step."""

import numpy as np
from jaxtyping import Int

from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.training.settings import AdamTraining, Training


def training_data(settings: Training, size: int | None = None, size_multiple: int = 1) -> Dataset:
    """Load the training images, at `size` if given, and refuse them if they do not suit the network or the batch."""
    label_flags = settings.labels, settings.label_column, settings.first_label
    source = load_data(settings.data, "train", size, *label_flags, labels_optional=True)
    data = source.select(settings.images, classes=settings.classes)
    if settings.grey:
        if not is_grey(data.images):
            raise InputError(f"--grey needs grey images, but {data.name} has colour images. Leave out --grey.")
        data = data.with_channels(1)
    for side in (side for side in data.sides if side % size_multiple):
        hint = " Resize the images with --size." if isinstance(settings, AdamTraining) else ""
        raise InputError(f"This network needs an image size that is a multiple of {size_multiple}, not {side}.{hint}")
    if settings.batch > len(data):
        raise InputError(
            f"--batch must be at most the number of training images, which is {len(data)}, not {settings.batch}."
        )
    return data


def rows_at(step: int, images: int, batch: int, seed: int) -> Int[np.ndarray, " batch"]:
    """The rows of a step's batch, taken from its epoch's seeded permutation."""
    epoch, position = divmod(step, images // batch)
    return np.random.default_rng([seed, 0, epoch]).permutation(images)[position * batch :][:batch]


def mirrored(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Flip each image left to right with probability 1/2."""
    return np.where(rng.random(len(images))[:, None, None, None] < 0.5, images[:, :, ::-1], images)


def may_be_mirrored(data: Dataset) -> bool:
    """Whether flips are valid augmentation. They are for colour photographs, but not for grey digits or scans."""
    return data.channels == 3
