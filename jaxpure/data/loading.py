"""Opening a data set from a name or a path."""

import dataclasses
import glob
import itertools
from pathlib import Path

import numpy as np

from jaxpure.activity import doing
from jaxpure.data import arrays, idx
from jaxpure.data.cifar import batch_files, read_cifar
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.folders import read_folder
from jaxpure.data.labels import LabelFile, counted_from_one, numbered
from jaxpure.data.limits import check_side
from jaxpure.data.listing import files_below, in_natural_order, is_picture
from jaxpure.data.parquet import read_parquet
from jaxpure.data.pictures import to_bytes
from jaxpure.data.svhn import read_mat
from jaxpure.errors import InputError

DATASETS = {
    "cifar10": "CIFAR-10 through tensorflow-datasets, in the official order",
    "cifar100": "CIFAR-100 likewise, with its fine labels",
    "mnist": "MNIST's digits, in the official order",
    "imagenet": "ImageNet's validation images, from the archive that you download",
    "demo-images": "Samples of ddpm-cifar10, model-labelled; for the demo alone",
}
_DEMO_IMAGES = Path(__file__).parent.parent / "assets" / "demo_images.npz"


@dataclasses.dataclass(frozen=True)
class _Request:
    """The arguments of `load_data` that the readers need."""

    split: str
    size: int | None
    labels: LabelFile | None
    label_column: str | None
    first_label: int | None
    labels_optional: bool

    def refuse_column(self, source: object) -> None:
        """Refuse --label-column for a source that has no columns, unless it goes with --labels."""
        if self.label_column and not self.labels:
            raise InputError(f"{source} has no columns. --label-column goes with --labels or with a parquet file.")

    def of_arrays(self, name: object, stored: arrays.Arrays) -> Dataset:
        """The data set of those images, with the labels of --labels or else with their own."""
        count = len(np.atleast_1d(stored.images))
        labels = self.labels.for_ordered(count) if self.labels else numbered(name, stored.labels)
        return Dataset.from_arrays(str(name), stored.images, *labels)

    def relabelled(self, data: Dataset) -> Dataset:
        """The data set with the labels of --labels, if that is given."""
        if not self.labels:
            return data
        numbers, names = self.labels.for_ordered(len(data), data.files)
        return dataclasses.replace(data, labels=numbers, class_names=names, class_folders=None)


@doing("Reading the images")
def load_data(
    source: str | Dataset,
    split: str = "test",
    size: int | None = None,
    labels: str | None = None,
    label_column: str | None = None,
    first_label: int | None = None,
    *,
    labels_optional: bool = False,
) -> Dataset:
    """Open a name in `DATASETS`, a file or a folder, at `split` if it has splits.

    `size` scales the images and crops their centre, as is usual for ImageNet. `labels`, `label_column` and
    `first_label` are as the flags. A folder whose labels seem to lie in a file that was not given is refused, unless
    `labels_optional` says that the caller may do without labels.
    """
    check_side("--crop", size or 0)
    label_column = label_column and label_column.strip()
    label_file = LabelFile(Path(labels).expanduser(), label_column) if labels else None
    request = _Request(split, size, label_file, label_column, first_label, labels_optional)
    if isinstance(source, Dataset):
        request.refuse_column(source.name)
        data = request.relabelled(source)
    else:
        data = _load(source, request)
    data = counted_from_one(data) if first_label == 1 else data
    return data if size is None or data.sides == (size, size) else _cropped(data, size)


def _cropped(data: Dataset, size: int) -> Dataset:
    def read(row: int) -> np.ndarray:
        return to_bytes(data[row : row + 1].floats()[0])

    images = Cropped(read, len(data), size, data.digest(), data.channels)
    return dataclasses.replace(data, images=images)  # type: ignore[arg-type]


def _packed_files(path: Path) -> list[Path]:
    """The files that a path stands for: itself, those that its * matches, or those of a folder without pictures."""
    if path.is_dir():
        files, searched = itertools.tee(files_below(path))
        return [] if any(map(is_picture, searched)) else in_natural_order(files)
    if path.exists():
        return [path]
    return in_natural_order(map(Path, glob.glob("*".join(map(glob.escape, str(path).split("*"))))))


def _load_named(name: str, request: _Request) -> Dataset:
    if name == "mnist":
        return request.of_arrays(name, idx.read_mnist(request.split))
    from jaxpure.data import tfds

    if name == "imagenet":
        return request.relabelled(tfds.read_imagenet(request.split, request.size or 224))
    return request.relabelled(tfds.read_cifar_named(name.replace("-", ""), request.split))


def _load(source: str, request: _Request) -> Dataset:
    name, split = source.lower(), request.split
    path = _DEMO_IMAGES if name == "demo-images" else Path(source).expanduser()
    is_cifar = bool(batch_files(path, split)) if path.is_dir() else name.endswith((".tar.gz", ".tgz", ".tar"))
    files = [] if is_cifar else _packed_files(path)
    if shards := [file for file in files if file.suffix.lower() == ".parquet"]:
        return read_parquet(path, shards, split, request.size, request.labels, request.label_column)
    is_named = name in ("cifar10", "cifar-10", "cifar100", "cifar-100", "mnist", "imagenet") and not path.exists()
    if not (is_named or path.exists()):
        raise InputError(f"{source} is no file, folder or named data set ({', '.join(DATASETS)}).")
    request.refuse_column(source)
    if is_named:
        return _load_named(name, request)
    if is_cifar:
        return request.relabelled(read_cifar(path, split))
    if idx_files := list(filter(idx.is_idx, files)):
        return request.of_arrays(path, idx.read_idx(idx.images_file(path, idx_files, split) if path.is_dir() else path))
    if path.is_dir():
        return read_folder(path, split, request.size, request.labels, request.labels_optional)
    if path.suffix.lower() == ".mat":
        return request.of_arrays(path, read_mat(path, ten_is_zero=request.first_label != 1))
    if path.suffix.lower() in arrays.SUFFIXES:
        return request.of_arrays(path, arrays.read_arrays(path, split))
    raise InputError(
        f"{source} is not an .npz, .npy, .pt, .mat or .parquet file, a file of IDX images, a CIFAR archive (.tar.gz) "
        "or a folder of images."
    )
