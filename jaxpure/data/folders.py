"""Finding the pictures below a folder, and its splits and classes."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.limits import check_expansion
from jaxpure.data.pictures import FORMAT_NAMES, SUFFIXES, read_picture
from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini", "icon\r"}
_SPLIT_FOLDERS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}


def _natural(path: Path) -> list[int | str]:
    """A sort key that orders 2 before 10, and ignores letter case."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix().casefold())]


def _entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden files and those that archivers and file managers leave behind."""
    entries = [path for path in folder.iterdir() if not (path.name[0] == "." or path.name.casefold() in _LITTER)]
    for path in entries:
        if not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which does not exist.")
    return sorted(entries)


def _files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link back to {folder.resolve()}, which holds it.")
    for path in _entries(folder):
        yield from _files_below(path, above | {folder.resolve()}) if path.is_dir() else [path]


def picture_files(folder: Path) -> list[Path]:
    """The pictures below a folder and its links, in natural order. Any other files are counted in a message."""
    found = list(_files_below(folder))
    pictures = sorted((path for path in found if path.suffix.lower() in SUFFIXES), key=_natural)
    if not pictures:
        raise InputError(f"{folder} holds no {FORMAT_NAMES} images.")
    if others := [path for path in found if path.suffix.lower() not in SUFFIXES]:
        count = f"{len(others):,} file{'s' * (len(others) > 1)}"
        _log.warning("Passed over %s, such as %s: only %s images are read.", count, others[0], FORMAT_NAMES)
    return pictures


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _root_of(folder: Path, split: str) -> Path:
    """The split's folder, also inside the one folder that an archive unpacks to. "train" alone may be a class."""
    inside = {path.name.casefold(): path for path in _subfolders(folder)}
    splits = {key: [inside[name] for name in names if name in inside] for key, names in _SPLIT_FOLDERS.items()}
    if all(splits.values()) or 0 < len(inside) == sum(map(len, splits.values())):
        if not splits[split]:
            raise InputError(f"{folder} has no {split} split, only {', '.join(inside)}. Give the subfolder itself.")
        _log.warning("%s has splits; taking %s.", folder, splits[split][0].name)
        return splits[split][0]
    if len(inside) == 1 and not (only := next(iter(inside.values()))).name.isdecimal():
        has_pictures = any(path.suffix.lower() in SUFFIXES for path in (*_entries(folder), *_entries(only)))
        if _subfolders(only) and not has_pictures and not folder.resolve().is_relative_to(only.resolve()):
            return _root_of(only, split)
    return folder


class _Classes(NamedTuple):
    """Each class folder's label. `names` are in the order of the labels, or None if the folders are numbered."""

    labels: dict[str, int]
    names: tuple[str, ...] | None


def _classes(folder: Path, with_pictures: set[str]) -> _Classes:
    names = sorted((path.name for path in _subfolders(folder)), key=str.casefold)
    empty = [folder / name for name in names if name not in with_pictures]
    if all(name.isdecimal() for name in with_pictures):
        for path in empty:
            _log.warning("%s holds no images.", path)
        return _Classes({name: int(name) for name in with_pictures}, None)
    for path in empty:
        raise InputError(
            f"{path} holds no {FORMAT_NAMES} images. Leaving a class out shifts the later labels: "
            "fill it, or name each class folder by its label. If it is no class, remove it."
        )
    if names != sorted(names):
        _log.warning("The classes of %s are numbered from A to Z, while torchvision puts capitals first.", folder)
    return _Classes({name: label for label, name in enumerate(names)}, tuple(names))


def _all_of_one_size(folder: Path, paths: list[Path]) -> np.ndarray:
    first = read_picture(paths[0])
    check_expansion(folder, first.nbytes * len(paths))
    images = np.empty((len(paths), *first.shape), np.uint8)
    for index, path in enumerate(paths):
        picture = read_picture(path)
        if picture.shape != first.shape:
            sizes = [f"{p.shape[1]}x{p.shape[0]}" for p in (picture, first)]
            raise InputError(
                f"{path} is {sizes[0]} but {paths[0]} is {sizes[1]}; a data set has one size. Give --crop."
            )
        images[index] = picture
    return images


def read_folder(folder: Path, split: str, crop: int | None = None) -> Dataset:
    """The pictures of a folder. Subfolders are classes: numbered by their names if those are numbers, else A-Z.

    Classes take turns, so that the first N images are not all of one class. With `crop`, pictures may have any size.
    """
    folder = _root_of(folder, split)
    groups: dict[str, list[Path]] = {}
    for path in picture_files(folder):
        parts = path.relative_to(folder).parts
        groups.setdefault(parts[0] if len(parts) > 1 else "", []).append(path)
    if "" in groups and len(groups) > 1:
        raise InputError(f"{groups[''][0]} lies beside the class folders of {folder}, so it has no label.")
    classes = _Classes({"": 0}, None) if "" in groups else _classes(folder, set(groups))
    rows = sorted((turn, classes.labels[name], path) for name in groups for turn, path in enumerate(groups[name]))
    paths, labels = [path for *_, path in rows], None if "" in groups else np.array([label for _, label, _ in rows])
    if crop:
        listing = "".join(f"{path.relative_to(folder).as_posix()} {path.stat().st_size}\n" for path in paths)
        images = Cropped(lambda row: read_picture(paths[row]), len(paths), crop, listing)
        data = Dataset.on_demand(str(folder), images, labels, classes.names)
    else:
        data = Dataset.from_arrays(str(folder), _all_of_one_size(folder, paths), labels, classes.names)
    by_class = sorted(range(len(rows)), key=lambda row: (rows[row][1], str(paths[row].parent), paths[row].name))
    class_folders = None if labels is None else {label: name for name, label in classes.labels.items()}
    return dataclasses.replace(data, class_folders=class_folders, by_class=np.array(by_class))
