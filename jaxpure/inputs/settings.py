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
    """The settings that every run has. Commands that do not make a run reuse some of them."""

    score: Named = setting(
        DEFAULT_SCORE,
        "The score (diffusion) model: a name from 'jaxpure list', a checkpoint file, a model folder, a Hugging Face "
        "Hub id, package.module:name or file.py:name.",
        metavar="MODEL",
    )
    classifier: Named = setting(
        DEFAULT_CLASSIFIER,
        "The classifier: a name from 'jaxpure list', a checkpoint file, a model folder, a Hugging Face Hub id, "
        "package.module:name or file.py:name.",
        metavar="MODEL",
    )
    data: Named = setting(
        "cifar10",
        "The data set: cifar10, cifar100, mnist, imagenet, an .npz, .npy, .pt, .mat or .parquet file, a CIFAR "
        "archive, or a folder of images.",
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
        False,
        "Run PyTorch modules in PyTorch through a callback, instead of translating them to JAX. This is slower, but "
        "works for any module.",
    )
    labels: str | None = setting(
        None,
        "A file with the images' labels: an .npy or .pt array, or a text table such as a CSV. For a folder of "
        "images, it must be a table with a file name and a label in each row.",
        metavar="FILE",
    )
    label_column: str | None = setting(
        None,
        "The column of the label table or parquet file that holds the labels, given by its heading or by its number, "
        "counting from 1.",
        metavar="COLUMN",
    )
    first_label: int | None = setting(
        None, "Whether the labels count the classes from 0 or from 1.", within=Range(0, 1)
    )
    class_order: str | None = setting(
        None,
        "How the data set's named classes are numbered. 'names' matches them to the classifier's class names, "
        "'natural' sorts them alphabetically or uses the numbers in their names, and 'torchvision' sorts their "
        "folders as torchvision does. Default: 'names' if all the names are known, and otherwise 'natural'.",
        choices=("names", "natural", "torchvision"),
    )
    classes: tuple[int, ...] | None = setting(
        None, "Use only the images of these classes, such as 3,5. The labels are not renumbered.", within=_INT32
    )
    crop: int | None = setting(
        None,
        "Scale the images and crop their centre to this size in pixels, following the classifier's own test-time "
        "preprocessing if it is known.",
        within=Range(1),
    )
    offset: int = setting(0, "The index of the first image to use, counting from 0.", within=_INT32)
    subset_seed: int | None = setting(
        None, "Use the images in the order of the random subset that DiffPure draws with this seed.", within=_INT32
    )
    seed: int = setting(0, "The random seed, which determines all noise.", within=_INT32)
    precision: str = setting(
        "auto",
        "The number format of the score network. 'auto' chooses it by the device and the kind of work, and is "
        "float32 on a CPU.",
        choices=("auto", *PRECISIONS),
    )
    batch: int | None = setting(
        None,
        "The batch size: the number of images or noisy states that the network processes at once on each device. "
        "Default: chosen to fit the device's memory.",
        within=Range(1),
    )
    deterministic: bool = setting(
        False, "On a GPU, use only deterministic kernels and turn off autotuning, to make results repeatable."
    )
    adopt: bool = setting(
        False,
        "Resume a run folder whose run.json is lost. With this flag you confirm that the same command made the "
        "folder's records.",
    )

    @property
    def stops_early(self) -> bool:
        """Whether the run may stop early, so that the planned work is only an upper bound."""
        return True

    def select_images(self, source: "Dataset", by_class: bool = False) -> "Dataset":
        """Select the run's images from the whole source. Each kind of run declares its own setting `images`."""
        return source.select(self.images, self.offset, self.subset_seed, self.classes, by_class=by_class)  # type: ignore[attr-defined]


@dataclasses.dataclass(kw_only=True)
class ImageCount(Settings):
    """The number of images in a run."""

    images: int = setting(
        1000, "The number of images to use. Give a larger number to extend an existing run.", within=Range(1)
    )
