"""Opening a data set from a name or a path."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxpure.data.cifar import batch_files, read_cifar
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.limits import check_expansion, check_side
from jaxpure.data.pictures import read_folder, to_bytes
from jaxpure.errors import InputError

DATASETS = {
    "cifar10": "CIFAR-10 through tensorflow-datasets, in the official order",
    "cifar100": "CIFAR-100 likewise, with its fine labels",
    "imagenet": "ImageNet's validation images, from the archive that you download",
    "demo-images": "Samples of ddpm-cifar10, model-labelled; for the demo alone",
}
_DEMO_IMAGES = Path(__file__).parent.parent / "assets" / "demo_images.npz"


def load_data(source: str, split: str = "test", size: int | None = None) -> Dataset:
    """A name in `DATASETS`, an `.npz` file, a CIFAR archive or a folder. Only CIFAR has splits.

    `size` scales the images and crops their centre, as is usual for ImageNet.
    """
    check_side("--crop", size or 0)
    data = _load(source, split, size)
    if size in (None, data.image_size):
        return data
    images = Cropped(lambda row: to_bytes(data[row : row + 1].floats()[0]), len(data), size or 0, data.digest())
    return Dataset.on_demand(data.name, images, data.labels)


def _load(source: str, split: str, size: int | None) -> Dataset:
    name, path = source.lower(), Path(source).expanduser()
    if name in ("cifar10", "cifar-10", "cifar100", "cifar-100", "imagenet") and not path.exists():
        from jaxpure.data import tfds

        return (
            tfds.read_imagenet(split, size or 224)
            if name == "imagenet"
            else tfds.read_cifar_named(name.replace("-", ""), split)
        )
    if name == "demo-images":
        return _read_npz(_DEMO_IMAGES)
    if path.is_dir():
        return read_cifar(path, split) if batch_files(path, split) else read_folder(path, size)
    if not path.exists():
        raise InputError(f"{source} is no file, folder or named data set ({', '.join(DATASETS)}).")
    if name.endswith(".npz"):
        return _read_npz(path)
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return read_cifar(path, split)
    raise InputError(f"{source} is not an .npz file, a CIFAR archive (.tar.gz) or a folder of images.")


def _read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            names = {name.lower(): name for name in stored}
            images, labels = (
                next((stored[names[name]] for name in accepted if name in names), None)
                for accepted in (("images", "x"), ("labels", "y"))
            )
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated or not an .npz file of plain arrays ({error}).") from None
    if images is None:
        raise InputError(f"{path} has no array named 'images'; it has {', '.join(names.values()) or 'none'}.")
    return Dataset.from_arrays(str(path), images, labels)
