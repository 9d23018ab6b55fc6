"""The labels of Tiny-ImageNet, whose validation images are in one folder beside a table of their WordNet ids."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxpure.data.labels import LabelFile, Labels
from jaxpure.data.listing import subfolders
from jaxpure.data.tables import read_cells
from jaxpure.errors import InputError

ANNOTATIONS = "val_annotations.txt"
_WNIDS = "wnids.txt"


def is_validation_folder(folder: Path) -> bool:
    """Whether the folder is Tiny-ImageNet's `val`. Its `test` has no labels."""
    return (folder / ANNOTATIONS).is_file()


def is_annotation(path: Path) -> bool:
    """Whether the file is one of the annotation files that Tiny-ImageNet keeps among its images."""
    return path.name in (ANNOTATIONS, f"{path.parent.name}_boxes.txt")


def _wnids(root: Path) -> tuple[str, ...]:
    """All classes, in the order in which torchvision's ImageFolder numbers the training folders."""
    if (root / _WNIDS).is_file():
        return tuple(sorted(set(read_cells(root / _WNIDS)[:, 0])))
    return tuple(sorted(path.name for path in subfolders(root / "train"))) if (root / "train").is_dir() else ()


def labels_of(folder: Path, pictures: Sequence[str]) -> Labels | None:
    """Return the labels of the images in `val/images` or `train/<wnid>/images`, or None for any other flat folder."""
    folder = folder.absolute()
    owner = folder.parent if folder.name.casefold() == "images" else folder
    if (owner.parent.parent / _WNIDS).is_file() and owner.name in (wnids := _wnids(owner.parent.parent)):
        return Labels(np.full(len(pictures), wnids.index(owner.name)), wnids)
    if not is_validation_folder(owner):
        return None
    labels = LabelFile(owner / ANNOTATIONS, column="2").for_pictures(pictures)
    numbers, names = labels
    if not (names and (wnids := _wnids(owner.parent))):
        return labels
    for unknown in sorted(set(names) - set(wnids)):
        raise InputError(f"{owner / ANNOTATIONS} has the class {unknown}, which {owner.parent} does not list.")
    return Labels(np.searchsorted(wnids, names)[numbers], wnids)
