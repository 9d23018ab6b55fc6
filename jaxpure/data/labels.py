"""Reading labels from a separate file, and converting class names to class numbers."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpure.data import arrays, label_columns
from jaxpure.data.dataset import Dataset, class_numbers
from jaxpure.data.pairing import bare_name, pair_by_name
from jaxpure.data.tables import Column, as_numbers, columns_of, read_cells
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input

_log = logging.getLogger("jaxpure")
_NO_CLASS_NAME = re.compile(r"|nan|n/?a|null|\?|-|(tensor)?[\[(']*-?\d+([.,]\d*)?[\])']*", re.IGNORECASE)
"""A missing value, or a number in a form that would sort as text."""


class Labels(NamedTuple):
    """Class numbers, which `Dataset` has yet to check, and the name of each class if the source gives names."""

    numbers: np.ndarray | None = None
    names: tuple[str, ...] | None = None

    def of_rows(self, rows: np.ndarray | slice) -> "Labels":
        """Select the labels of those rows. The classes keep their numbers."""
        return self if self.numbers is None else self._replace(numbers=self.numbers[rows])

    def checked(self, source: object, count: int) -> "Labels":
        """Check that there is a class number or a one-hot row for each of `count` images, and return the labels."""
        return self if self.numbers is None else self._replace(numbers=class_numbers(str(source), self.numbers, count))


def numbered(source: object, values: np.ndarray | None) -> Labels:
    """Convert values to labels. Numbers are kept, even if written as text. Class names are numbered in sorted order."""
    if values is None or values.dtype.kind not in "OUS":
        return Labels(values)
    cells = np.array([str(cell.decode(errors="replace") if isinstance(cell, bytes) else cell) for cell in values.flat])
    numbers = as_numbers(cells.astype(object))
    is_text = np.isnan(numbers)
    if not is_text.any():
        return Labels(numbers.reshape(values.shape))
    names, numbers = np.unique(cells, return_inverse=True)
    is_odd = np.isin(cells, [name for name in names if _NO_CLASS_NAME.fullmatch(name)])
    if not is_text.all():
        is_odd = is_text if 2 * is_text.sum() <= len(cells) else ~is_text
    for row in np.flatnonzero(is_odd):
        found = repr(str(cells[row])) if cells[row] else "empty"
        raise InputError(
            f"Label {row + 1:,} of {source} is {found}. The labels must be either all class numbers or all class names."
        )
    spellings: dict[str, str] = {}
    for name in map(str, names):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{source} has the classes {other!r} and {name!r}, which differ only in letter case. Use one spelling "
                "for each class."
            )
    return Labels(numbers, tuple(spellings.values()))


def _one_hot(columns: Sequence[Column]) -> Labels | None:
    if len(columns) < 2 or not all(np.isin(column.numbers, (0, 1)).all() for column in columns):
        return None
    rows = np.column_stack([column.numbers for column in columns])
    if not (rows.sum(1) == 1).all() or (len(columns) == 2 and any(map(label_columns.is_plain_label, columns))):
        return None
    has_names = all(column.heading and not column.heading.isdecimal() for column in columns)
    return Labels(rows.argmax(1), tuple(map(str, columns)) if has_names else None)


def _is_one_list(cells: np.ndarray, count: int) -> bool:
    """Whether the cells are the labels of all images, written with several on each line."""
    if cells.size != count or len(cells) == 1:
        return cells.size == count
    numbers = as_numbers(cells)
    ids = np.sort(numbers[:, 0]) if cells.shape[1] == 2 else numbers[:, 0]
    is_numbered = len(cells) > 2 and np.all(np.diff(ids) == 1)
    return not (np.isnan(numbers).any() or is_numbered)


@dataclasses.dataclass(frozen=True)
class LabelFile:
    """The file of --labels, and the --label-column that was given with it."""

    path: Path
    column: str | None = None

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise InputError(f"The label file {self.path} does not exist, or is not a file.")
        if self.column and self._is_array:
            raise InputError(
                f"--label-column applies only to a table or a parquet file, but {self.path} is an array. Leave out "
                "--label-column."
            )

    @property
    def _is_array(self) -> bool:
        return self.path.suffix.lower() in (".npy", *arrays.TORCH_SUFFIXES)

    def _chosen(self, columns: Sequence[Column]) -> Column | None:
        return label_columns.chosen_column(self.path, columns, self.column) if self.column else None

    def _labels_in(self, columns: Sequence[Column], chosen: Column | None) -> tuple[Labels, list[Column]]:
        """The label of each row, and the columns that hold no labels."""
        candidates = [chosen] if chosen else label_columns.without_ids(columns)
        if not (labels := _one_hot(candidates)):
            candidates = [label_columns.only_label_column(self.path, candidates)]
            labels = numbered(self.path, candidates[0].cells)
            if not chosen and len(columns) > 1:
                _log.info("Reading the labels of %s from its column %s.", self.path, candidates[0])
        return labels, [column for column in columns if column not in candidates]

    def for_ordered(self, count: int, files: np.ndarray | None = None) -> Labels:
        """Read the labels of `count` ordered images. A table that names their `files` may list them in any order."""
        if self._is_array:
            return numbered(self.path, arrays.read_array(self.path, "labels")).checked(self.path, count)
        cells = read_cells(self.path)
        if files is not None and cells.shape[1] > 1:
            bare_names = set(map(bare_name, files))
            if any(bare_name(cell) in bare_names for cell in cells[np.isnan(as_numbers(cells))]):
                return self.for_pictures(list(files))
        return self._for_rows(cells, count).checked(self.path, count)

    def _for_rows(self, cells: np.ndarray, count: int) -> Labels:
        if not self.column and _is_one_list(cells, count):
            cells = cells.reshape(-1, 1)
        has_heading = label_columns.has_heading(cells, self.column, first_row_is_spare=len(cells) == count + 1)
        if (rows := len(cells) - has_heading) != count:
            may_be_heading = rows == count + 1 and not has_heading and list(cells[0]) == ["0"]
            hint = " If its first row is the heading that pandas writes, give --label-column 0." * may_be_heading
            raise InputError(f"{self.path} has {rows:,} rows of labels for {count:,} images.{hint}")
        columns = columns_of(cells, has_heading)
        labels, others = self._labels_in(columns, self._chosen(columns))
        are_distinct = labels.numbers is not None and len(np.unique(labels.numbers)) == count
        return labels.of_rows(label_columns.rows_in_order(self.path, others, labels_are_distinct=are_distinct))

    def for_pictures(self, pictures: Sequence[str]) -> Labels:
        """Read the labels of image files from a table that names each file.

        Rows for other files still count when the classes are numbered.
        """
        names, labels = self._named_rows(pictures)
        pairs = pair_by_name(pictures, list(names.cells), self.path)
        if missing := [picture for picture, rows in zip(pictures, pairs, strict=True) if not rows]:
            raise InputError(
                f"{self.path} does not have a row for {len(missing):,} of the {len(pictures):,} images, such as "
                f"{missing[0]}. Add rows for these images, or move them out of the folder."
            )
        numbers = labels.numbers
        for picture, (first, *repeats) in zip(pictures, pairs, strict=True):
            for row in (row for row in repeats if numbers is not None and numbers[row] != numbers[first]):
                raise InputError(
                    f"{self.path} gives {picture} two different labels, in its rows for {names.cells[first]} and "
                    f"{names.cells[row]}. Keep one of them."
                )
        if spare := sorted(set(range(len(names.cells))).difference(*pairs)):
            counts = f"{len(spare):,} of the {len(names.cells):,}"
            warn_of_input(f"{counts} rows of {self.path} do not match any image file, such as {names.cells[spare[0]]}.")
        return labels.of_rows(np.array([rows[0] for rows in pairs])).checked(self.path, len(pictures))

    def _named_rows(self, pictures: Sequence[str]) -> tuple[Column, Labels]:
        """The table's column of file names, and the label of each of its rows."""
        needs_names = InputError(
            f"The images of a folder are matched to their labels by file name, so {self.path} must be a table with a "
            f"file name and a label in each row, such as '{Path(pictures[0]).name},3'. It does not have such columns "
            "for these images."
        )
        if self._is_array or (cells := read_cells(self.path)).shape[1] < 2:
            raise needs_names
        bare_names = set(map(bare_name, pictures))
        is_spare = bare_names.isdisjoint(map(bare_name, cells[0]))
        columns = columns_of(cells, label_columns.has_heading(cells, self.column, first_row_is_spare=is_spare))
        chosen = self._chosen(columns)
        names = label_columns.name_column(self.path, [column for column in columns if column is not chosen], bare_names)
        if names is None:
            raise needs_names
        return names, self._labels_in([column for column in columns if column is not names], chosen)[0]


def counted_from_one(data: Dataset) -> Dataset:
    """Subtract one from each label, as --first-label 1 requires."""
    labels = data.require_labels()
    if labels.min() == 0:
        cause = "has class names, which are numbered from 0" if data.class_names else "contains the label 0"
        raise InputError(f"{data.name} {cause}, so its labels do not count from 1. Leave out --first-label 1.")
    return dataclasses.replace(
        data,
        labels=labels - 1,
        class_names=data.class_names and data.class_names[1:],
        class_folders=data.class_folders and {label - 1: name for label, name in data.class_folders.items()},
    )
