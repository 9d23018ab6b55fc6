"""The settings that name a job's models and images, and say how it uses the device."""

import dataclasses
from typing import TYPE_CHECKING

from jaxpure.checkpoints.settings import DEFAULT_CLASSIFIER, DEFAULT_SCORE, Overrides
from jaxpure.models.precisions import PRECISIONS
from jaxpure.names import Named
from jaxpure.settings import Range, Settings, same_as, setting

if TYPE_CHECKING:
    from jaxpure.data.dataset import Dataset

_INT32 = Range(0, 2**31 - 1)


@dataclasses.dataclass(kw_only=True)
class InputSettings(Settings):
    """The settings that every run has. The other commands take the ones that they need."""

    score: Named = setting(
        DEFAULT_SCORE, "A name, checkpoint, folder, hub id, package.module:name or file.py:name.", metavar="MODEL"
    )
    classifier: Named = setting(DEFAULT_CLASSIFIER, "The classifier, given as a score model is.", metavar="MODEL")
    data: Named = setting(
        "cifar10",
        "cifar10, cifar100, mnist, imagenet, an .npz, .npy, .pt, .mat or .parquet file, a CIFAR archive or a folder.",
        metavar="DATA",
    )
    mean: tuple[float, ...] | None = same_as(Overrides, "mean")
    std: tuple[float, ...] | None = same_as(Overrides, "std")
    image_size: int | None = same_as(Overrides, "image_size")
    ema: bool | None = same_as(Overrides, "ema")
    schedule: str | None = same_as(Overrides, "schedule")
    prediction: str | None = same_as(Overrides, "prediction")
    attention_order: str | None = same_as(Overrides, "attention_order")
    heads: int | None = same_as(Overrides, "heads")
    head_width: int | None = same_as(Overrides, "head_width")
    in_torch: bool = setting(
        False, "Call PyTorch modules back in place of translating them: slower, but for any module."
    )
    labels: str | None = setting(
        None, "The images' labels: .npy, .pt, or a table as text, which for a folder names each file.", metavar="FILE"
    )
    label_column: str | None = setting(
        None, "The column that holds the labels, by its heading or its number from 1.", metavar="COLUMN"
    )
    first_label: int | None = setting(None, "The number of the first class in the labels: 0 or 1.", within=Range(0, 1))
    class_order: str | None = setting(
        None,
        "How named classes are numbered: by the classifier's names, from A to Z or by their numbers (natural), "
        "or as torchvision sorts folders. Default: by the names if they are known, and otherwise natural.",
        choices=("names", "natural", "torchvision"),
    )
    classes: tuple[int, ...] | None = setting(
        None, "Take only the images of these classes, as 3,5. They keep their labels.", within=_INT32
    )
    crop: int | None = setting(
        None, "Scale the images and crop their centre to this size, as the classifier was tested.", within=Range(1)
    )
    offset: int = setting(0, "The first image.", within=_INT32)
    subset_seed: int | None = setting(None, "Take the images in the order of DiffPure's random subset.", within=_INT32)
    seed: int = setting(0, "Fixes all noise.", within=_INT32)
    precision: str = setting("auto", "The score network's format.", choices=("auto", *PRECISIONS))
    batch: int | None = setting(
        None, "States that the network takes at once, on each device. Default: what fits.", within=Range(1)
    )
    deterministic: bool = setting(False, "On a GPU, take only kernels that repeat their result, and do not autotune.")
    adopt: bool = setting(False, "Vouch that this command made the records of a folder that has lost its run.json.")

    @property
    def stops_early(self) -> bool:
        """Whether the planned work is only an upper bound."""
        return True

    def select_images(self, source: "Dataset", by_class: bool = False) -> "Dataset":
        """The images that the run takes from the whole source. Each kind of run has its number of `images`."""
        return source.select(self.images, self.offset, self.subset_seed, self.classes, by_class=by_class)  # type: ignore[attr-defined]


@dataclasses.dataclass(kw_only=True)
class ImageCount(Settings):
    """How far a run goes."""

    images: int = setting(1000, "How many images. A larger number extends a run.", within=Range(1))
