"""Images and labels that were saved as arrays, by NumPy or by PyTorch."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpure.data import limits
from jaxpure.errors import InputError
from jaxpure.torch_files.reading import read_torch_file

TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".npz", ".npy", *TORCH_SUFFIXES)
_IMAGES = ("images", "x", "data", "arr_0")
_LABELS = ("labels", "y", "targets", "label", "target", "arr_1")


class Arrays(NamedTuple):
    """Images and labels as they were saved, not yet checked."""

    images: np.ndarray
    labels: np.ndarray | None


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None


def _array(path: Path, what: str, value: Any) -> np.ndarray:
    """Return a stored array, or a list of numbers as an array. Any other value is refused."""
    if isinstance(value, list) and all(isinstance(v, int | float) or getattr(v, "ndim", 1) == 0 for v in value):
        value = np.array(value)
    if not isinstance(value, np.ndarray):
        raise InputError(f"The {what} in {path} are not a single array or tensor. Stack them before saving.")
    limits.check_expansion(path, value.nbytes)
    return value


def _by_name(path: Path, stored: Mapping[Any, Any], split: str, first: tuple[str, ...]) -> Arrays:
    """Find the images and labels under a common name, which may include the split, as Keras's x_test does."""
    names = {name.lower(): name for name in stored if isinstance(name, str)}
    for pattern in ("{}", f"{{}}_{split}", f"{split}_{{}}"):
        images, labels = (
            next((names[key] for key in map(pattern.format, accepted) if key in names), None)
            for accepted in (first + _IMAGES, _LABELS)
        )
        if images:
            return Arrays(
                _array(path, "images", stored[images]), _array(path, "labels", stored[labels]) if labels else None
            )
    held, other = ", ".join(names.values()) or "none", first[0] if first else f"x_{split}"
    raise InputError(f"{path} does not have an array named 'images' or '{other}'. Its arrays are: {held}.")


@contextlib.contextmanager
def opened_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Open an .npz file that is within the size limit. Its arrays are loaded only when they are accessed."""
    with _reading(path, "an .npz file of plain arrays"):
        with zipfile.ZipFile(path) as archive:
            limits.check_expansion(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            yield stored


def _read_npz(path: Path, split: str, first: tuple[str, ...]) -> Arrays:
    with opened_npz(path) as stored:
        return _by_name(path, stored, split, first)


def read_npy(path: Path) -> np.ndarray:
    """Read an .npy file. It is memory-mapped first, so that its header cannot ask for more memory than its size."""
    limits.check_expansion(path, path.stat().st_size)
    with _reading(path, "an .npy file of one plain array"):
        return np.array(np.lib.format.open_memmap(path, "r"))


def _read_tensors(path: Path, split: str, first: tuple[str, ...]) -> Arrays:
    """Read a PyTorch file that holds a tensor of images, a pair of images and labels, or a dict of them."""
    content = read_torch_file(path, limits.MAX_BYTES)
    if isinstance(content, dict):
        return _by_name(path, content, split, first)
    if isinstance(content, list) and len(content) == 2:
        return Arrays(_array(path, "images", content[0]), _array(path, "labels", content[1]))
    if isinstance(content, np.ndarray):
        return Arrays(_array(path, "images", content), None)
    raise InputError(
        f"{path} does not contain a tensor, a pair of tensors or a dict of tensors. Save the data with "
        "torch.save((images, labels), FILE)."
    )


def read_arrays(path: Path, split: str, first: tuple[str, ...] = ()) -> Arrays:
    """Read a file with one of `SUFFIXES`. The names in `first` are tried for the images before the usual names."""
    if path.suffix.lower() == ".npy":
        return Arrays(read_npy(path), None)
    return (_read_npz if path.suffix.lower() == ".npz" else _read_tensors)(path, split, first)


def read_array(path: Path, what: str) -> np.ndarray:
    """Read the single array of an .npy or PyTorch file. `what` names its values in messages."""
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    return _array(path, what, read_torch_file(path, limits.MAX_BYTES))
