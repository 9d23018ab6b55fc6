"""Opening a data set from a name or a path."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxpure.data.cifar import batch_files, read_cifar
from jaxpure.data.dataset import Dataset, refuse_oversized
from jaxpure.data.pictures import read_folder
from jaxpure.errors import InputError

DATASETS = {
    "cifar10": "CIFAR-10 through tensorflow-datasets, in the official order",
    "demo-images": "Samples of ddpm-cifar10, model-labelled; for the demo alone",
}
_DEMO_IMAGES = Path(__file__).parent.parent / "assets" / "demo_images.npz"


def load_data(source: str, split: str = "test", size: int | None = None) -> Dataset:
    """A name in `DATASETS`, an `.npz` file, a CIFAR-10 archive or a folder. Only CIFAR-10 has splits."""
    name, path = source.lower(), Path(source).expanduser()
    if name in ("cifar10", "cifar-10") and not path.exists():
        from jaxpure.data.tfds import read_tfds

        return read_tfds(split)
    if name == "demo-images":
        return _read_npz(_DEMO_IMAGES)
    if path.is_dir():
        return read_cifar(path, split) if batch_files(path, split) else read_folder(path)
    if not path.exists():
        raise InputError(f"{source} is no file, folder or named data set ({', '.join(DATASETS)}).")
    if name.endswith(".npz"):
        return _read_npz(path)
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return read_cifar(path, split)
    raise InputError(f"{source} is not an .npz file, a CIFAR-10 archive (.tar.gz) or a folder of images.")


def _read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            refuse_oversized(path, sum(entry.file_size for entry in archive.infolist()))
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
