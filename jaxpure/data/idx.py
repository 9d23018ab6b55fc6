"""The IDX files of MNIST and of the data sets that copy its format, plain or gzipped."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxpure.data.arrays import Arrays
from jaxpure.data.limits import check_expansion, check_side
from jaxpure.data.splits import files_of_split
from jaxpure.errors import InputError
from jaxpure.storage.download import fetch

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist"
MNIST_FILES = {
    "test": {
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
    "train": {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    },
}
"""The SHA-256 of each split's images and labels, as tensorflow-datasets lists them."""
_NAME = re.compile(r"(?P<set>.*)(?P<content>images[-._]idx3|labels[-._]idx1)[-._]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = 0x800


def _set_of(path: Path, content: str) -> str | None:
    """The prefix that a set's two file names share, or None if the file does not hold that `content`."""
    match = _NAME.fullmatch(path.name)
    return match["set"].lower() if match and match["content"].lower().startswith(content) else None


def is_idx(path: Path) -> bool:
    """Whether the file has the name of an IDX file of images or labels."""
    return bool(_NAME.fullmatch(path.name))


def read_idx_array(path: Path, axes: int) -> np.ndarray:
    """Read an IDX array of unsigned bytes: a magic number, the size of each axis, and the values."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
            magic, *shape = struct.unpack(f">{1 + axes}I", stream.read(4 * (1 + axes)))
            if magic != _UNSIGNED_BYTES + axes:
                raise InputError(
                    f"{path} does not have the header of an IDX file of {'images' if axes > 1 else 'labels'}. If the "
                    "file is compressed, its name must end in .gz."
                )
            size = math.prod(shape)
            check_expansion(path, size)
            check_side(path, max(shape[1:], default=0))
            content = stream.read(size + 1)
    except (struct.error, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is truncated or not an IDX file: {error}.") from None
    if len(content) != size:
        raise InputError(f"{path} is truncated or too long: its header declares {size:,} values.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_idx(path: Path) -> Arrays:
    """Read a file of images, and the file of labels beside it if there is one."""
    if (name := _set_of(path, "images")) is None:
        raise InputError(
            f"{path} is an IDX file of labels. Give the file of images instead, or the folder with both files."
        )
    labels = [file for file in sorted(path.parent.iterdir()) if _set_of(file, "labels") == name and file.is_file()]
    return Arrays(read_idx_array(path, 3)[..., None], read_idx_array(labels[0], 1) if labels else None)


def images_file(folder: Path, files: list[Path], split: str) -> Path:
    """Find the split's file of images among the IDX files below a folder."""
    # torchvision keeps each file both plain and gzipped.
    sets = {(path.parent, _set_of(path, "images")): path for path in sorted(files, reverse=True)}
    names = sorted(path.relative_to(folder).as_posix() for (_, name), path in sets.items() if name is not None)
    found = next(iter(files_of_split(names, split)), [])
    if len(found) != 1:
        cause = f"IDX images of several {split} sets" if found else f"no IDX images of the {split} split"
        raise InputError(
            f"{folder} contains {cause}. Give a single file of images. The candidates are: "
            f"{', '.join(found or names) or 'none'}."
        )
    return folder / found[0]


def read_mnist(split: str) -> Arrays:
    """Read a split of MNIST in the official order. Its two files are downloaded into the cache on first use."""
    images, labels = (fetch(f"{MNIST_URL}/{name}", sha256) for name, sha256 in MNIST_FILES[split].items())
    return Arrays(read_idx_array(images, 3)[..., None], read_idx_array(labels, 1))
