"""Reading a folder of images, which are labelled by their class folders or by a table."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpure.data import layouts, tiny_imagenet
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.labels import LabelFile, Labels
from jaxpure.data.listing import picture_files, subfolders
from jaxpure.data.pictures import FORMAT_NAMES, read_picture, stack_pictures
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input


class _Classes(NamedTuple):
    """Each class folder's label. `names` are in the order of the labels, or None if the folders are numbered."""

    labels: dict[str, int]
    names: tuple[str, ...] | None


class _Listed(NamedTuple):
    """The image files in the order of the data set, and their labels."""

    paths: list[Path]
    labels: Labels
    class_folders: dict[int, str] | None = None


def _classes(folder: Path, with_pictures: set[str]) -> _Classes:
    names = sorted((path.name for path in subfolders(folder)), key=str.casefold)
    empty = [folder / name for name in names if name not in with_pictures]
    if all(name.isdecimal() for name in with_pictures):
        for path in empty:
            warn_of_input(f"The folder {path} does not contain any images.")
        return _Classes({name: int(name) for name in with_pictures}, None)
    for path in empty:
        raise InputError(
            f"The class folder {path} does not contain any {FORMAT_NAMES} images, and skipping it would shift the "
            "labels of the later classes. Add images to it, or rename each class folder to its label. If this folder "
            "is not a class, remove it or give --labels."
        )
    return _Classes({name: label for label, name in enumerate(names)}, tuple(names))


def _by_subfolder(folder: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """The image files below each subfolder. Those in the folder itself have the key ""."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        parts = path.relative_to(folder).parts
        groups.setdefault(parts[0] if len(parts) > 1 else "", []).append(path)
    return groups


def _in_class_folders(folder: Path, groups: dict[str, list[Path]]) -> _Listed:
    if "" in groups:
        raise InputError(
            f"{groups[''][0]} is not inside any of the class folders of {folder}, so it does not have a label. Move "
            "it into a class folder, or give --labels."
        )
    classes = _classes(folder, set(groups))
    rows = sorted((turn, classes.labels[name], path) for name in groups for turn, path in enumerate(groups[name]))
    labels = Labels(np.array([label for _, label, _ in rows]), classes.names)
    return _Listed([path for *_, path in rows], labels, {label: name for name, label in classes.labels.items()})


def _listed(folder: Path, table: LabelFile | None) -> _Listed:
    def is_expected(path: Path) -> bool:
        return tiny_imagenet.is_annotation(path) or (table is not None and path.samefile(table.path))

    groups = _by_subfolder(folder, picture_files(folder, is_expected))
    if table is None and set(groups) != {""}:
        return _in_class_folders(folder, groups)
    turns = [(turn, path) for group in groups.values() for turn, path in enumerate(group)]
    paths = [path for _, path in sorted(turns, key=lambda row: row[0])]
    names = [path.absolute().as_posix() for path in paths]
    if table and (table.column or table.path.name != tiny_imagenet.ANNOTATIONS):
        return _Listed(paths, table.for_pictures(names))
    return _Listed(paths, tiny_imagenet.labels_of(table.path.parent if table else folder, names) or Labels())


def read_folder(
    folder: Path, split: str, crop: int | None = None, table: LabelFile | None = None, labels_optional: bool = False
) -> Dataset:
    """Read the images of a folder, with labels from the `table` or else from their class folders.

    Class folders are numbered by their names if those are numbers, and otherwise in alphabetical order. The subfolders'
    images are interleaved, so that the first N images are not all of one class. With `crop`, the images may have any
    size.
    """
    root = layouts.root_of(folder, split)
    inner = layouts.pictures_subfolder(root)
    paths, labels, class_folders = _listed(inner or root, table)
    if inner and labels.numbers is None and not labels_optional and (beside := layouts.label_files(root)):
        raise InputError(
            f"{inner} does not look like a class folder, and the labels seem to be in "
            f"{', '.join(path.name for path in beside[:5])} beside it. Give --labels with a table that has a file "
            f"name and a label in each row. To read the images without labels, give {inner} itself."
        )
    if crop:
        listing = "".join(f"{path.relative_to(root).as_posix()} {path.stat().st_size}\n" for path in paths)
        images = Cropped(lambda row: read_picture(paths[row]), len(paths), crop, listing)
        data = Dataset.on_demand(str(root), images, *labels)
    else:
        data = Dataset.from_arrays(str(root), stack_pictures(root, len(paths), paths.__getitem__), *labels)
    classes = np.zeros(len(paths)) if data.labels is None else data.labels
    by_class = sorted(range(len(paths)), key=lambda row: (classes[row], str(paths[row].parent), paths[row].name))
    files = np.array([path.relative_to(inner or root).as_posix() for path in paths], object)
    return dataclasses.replace(data, class_folders=class_folders, by_class=np.array(by_class), files=files)
