"""Opening a data set from a name or a path."""

from pathlib import Path

import numpy as np

from jaxpure.data import arrays
from jaxpure.data.cifar import batch_files, read_cifar
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.folders import read_folder
from jaxpure.data.limits import check_side
from jaxpure.data.pictures import to_bytes
from jaxpure.errors import InputError

DATASETS = {
    "cifar10": "CIFAR-10 through tensorflow-datasets, in the official order",
    "cifar100": "CIFAR-100 likewise, with its fine labels",
    "imagenet": "ImageNet's validation images, from the archive that you download",
    "demo-images": "Samples of ddpm-cifar10, model-labelled; for the demo alone",
}
_DEMO_IMAGES = Path(__file__).parent.parent / "assets" / "demo_images.npz"


def load_data(
    source: str | Dataset,
    split: str = "test",
    size: int | None = None,
    labels: str | None = None,
    label_column: str | None = None,
    first_label: int | None = None,
) -> Dataset:
    """Open a name in `DATASETS`, a file of arrays, a CIFAR archive or a folder, at `split` if it has splits.

    `size` scales the images and crops their centre, as is usual for ImageNet. `labels` names a file of labels for
    the images of a file of arrays.
    """
    check_side("--crop", size or 0)
    data = source if isinstance(source, Dataset) else _load(source, split, size, labels)
    if size in (None, data.image_size):
        return data

    def read(row: int) -> np.ndarray:
        return to_bytes(data[row : row + 1].floats()[0])

    images = Cropped(read, len(data), size or 0, data.digest(), data.channels)
    return Dataset.on_demand(data.name, images, data.labels)


def _load(source: str, split: str, size: int | None, labels: str | None) -> Dataset:
    name = source.lower()
    path = _DEMO_IMAGES if name == "demo-images" else Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in arrays.SUFFIXES:
        images, own = arrays.read_arrays(path, split)
        return Dataset.from_arrays(str(path), images, arrays.read_labels(Path(labels).expanduser()) if labels else own)
    is_named = name in ("cifar10", "cifar-10", "cifar100", "cifar-100", "imagenet") and not path.exists()
    if not (is_named or path.exists()):
        raise InputError(f"{source} is no file, folder or named data set ({', '.join(DATASETS)}).")
    if labels:
        raise InputError(
            f"--labels goes with an .npy, .npz or .pt file, whose images have an order; not with {source}."
        )
    if is_named:
        from jaxpure.data import tfds

        if name == "imagenet":
            return tfds.read_imagenet(split, size or 224)
        return tfds.read_cifar_named(name.replace("-", ""), split)
    if path.is_dir():
        return read_cifar(path, split) if batch_files(path, split) else read_folder(path, split, size)
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return read_cifar(path, split)
    raise InputError(f"{source} is not an .npz, .npy or .pt file, a CIFAR archive (.tar.gz) or a folder of images.")
