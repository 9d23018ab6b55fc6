"""The official CIFAR-10 and CIFAR-100 archives, Python or binary version, packed or unpacked."""

import codecs
import io
import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.data.dataset import Dataset
from jaxpure.data.limits import check_expansion
from jaxpure.errors import InputError

CIFAR10_TEST = "8353b1fbf11acba6dc8b5e9d2fb108294de95b6e979d31428bf914289e4189c5"
"""The `Dataset.digest` of the CIFAR-10 test set, whatever file it comes from."""
_BATCHES = {"test": re.compile(r"test(_batch)?(\.bin)?"), "train": re.compile(r"(data_batch_\d|train)(\.bin)?")}
_PICKLED: dict[str, Any] = {
    "_reconstruct": np.empty(0).__reduce__()[0],
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "encode": codecs.encode,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] in ("numpy", "_codecs") and name in _PICKLED:
            return _PICKLED[name]
        raise pickle.UnpicklingError(f"loading it would run code ({module}.{name})")


def batch_files(folder: Path, split: str) -> list[Path]:
    """Find the split's batch files in an unpacked archive, or in the folder into which it was unpacked."""
    paths = [*folder.glob("*"), *folder.glob("cifar-10*/*")]
    return sorted(path for path in paths if _BATCHES[split].fullmatch(path.name) and path.is_file())


def _contents(path: Path, split: str) -> dict[str, bytes]:
    if path.is_dir():
        paths = batch_files(path, split)
        check_expansion(path, sum(file.stat().st_size for file in paths))
        return {file.name: file.read_bytes() for file in paths if file.parent == paths[0].parent}
    contents, size = {}, 0
    with tarfile.open(path) as archive:
        for member in archive:
            size += member.size
            check_expansion(path, size)
            name = Path(member.name).name
            if _BATCHES[split].fullmatch(name) and (handle := archive.extractfile(member)):
                contents[name] = handle.read()
    return contents


def _parse(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    hundred = "batch" not in name  # CIFAR-100 gives a coarse label before the fine one.
    if name.endswith(".bin"):
        rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + hundred + 3 * 32 * 32)
        return rows[:, 1 + hundred :], rows[:, int(hundred)]
    batch = _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
    return batch[b"data"], np.asarray(batch[b"fine_labels" if hundred else b"labels"])


def read_cifar(path: Path, split: str) -> Dataset:
    """Read a split of a CIFAR archive, in the official order."""
    try:
        batches = [_parse(name, content) for name, content in sorted(_contents(path, split).items())]
    except InputError:
        raise
    except (tarfile.TarError, pickle.UnpicklingError, zlib.error, EOFError, KeyError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is truncated or not a CIFAR archive: {cause}.") from None
    if not batches:
        raise InputError(f"{path} does not contain a CIFAR batch file for the {split} split.")
    pixels, labels = map(np.concatenate, zip(*batches, strict=True))
    return Dataset.from_arrays(str(path), pixels.reshape(-1, 3, 32, 32), labels)
