"""Tables that were saved as text, read into columns of cells."""

import csv
import dataclasses
import functools
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from jaxpure.data.limits import check_expansion
from jaxpure.errors import InputError

_SEPARATORS = "\t;,|"
_CONTENT = re.compile(rf'[^\s\0"{_SEPARATORS}]')
_BYTES_PER_CHARACTER = 32  # A cell of one digit becomes a Python string.


def as_numbers(cells: np.ndarray) -> np.ndarray:
    """Convert the cells to floats, with NaN for each cell that is not a number."""
    numbers = np.asarray(pd.to_numeric(cells.ravel(), errors="coerce"), float).reshape(cells.shape)
    return numbers.clip(-1e300, 1e300)  # The difference of two infinite cells would be NaN, with a warning.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A column of a table. Its `number` counts from 1, and its `heading` is None in a table without headings."""

    number: int
    heading: str | None
    cells: np.ndarray

    def __str__(self) -> str:
        """The value of --label-column that picks this column."""
        return self.heading if self.heading and not self.heading.isdecimal() else str(self.number)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The cells as floats, with NaN for each cell that is not a number."""
        return as_numbers(self.cells)

    @property
    def is_whole(self) -> bool:
        """Whether every cell is a whole number."""
        return bool(np.all(np.isfinite(self.numbers) & (self.numbers == self.numbers.round())))

    @property
    def is_distinct(self) -> bool:
        """Whether no two cells are equal."""
        return len(set(self.cells)) == len(self.cells)


def _separator(lines: list[str]) -> str:
    """The separator that most rows hold. pandas's own guess would split a single column at one of its letters."""
    rows = lines[1:] or lines
    for separator in _SEPARATORS:
        if 2 * sum(separator in row for row in rows) > len(rows):
            return separator
    return " " if all(len(row.split()) > 1 for row in rows) else "\t"


def _has_title(lines: list[str], separator: str) -> bool:
    """Whether the first line has another number of cells than the rows below it."""
    first, *below = (
        len(next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)))
        for line in (*lines[:2], lines[-1])
    )
    return first not in below


def read_cells(path: Path) -> np.ndarray:
    """Read the table as rows of strings, without any title, empty rows or trailing empty columns. Headings are kept."""
    check_expansion(path, _BYTES_PER_CHARACTER * path.stat().st_size)
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        filled = [line for line in lines if _CONTENT.search(line)]
        if not filled:
            raise InputError(f"{path} does not contain any labels.")
        separator = _separator(filled)
        table = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            skiprows=lines.index(filled[0]) + _has_title(filled, separator),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
        )
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not an .npy or .pt file, and is not UTF-8 text. Save the table as a UTF-8 CSV file."
        ) from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise InputError(
            f"{path} cannot be read as a table: {str(error).split('C error: ')[-1].strip()}. "
            "Separate the columns by commas, and put a cell that holds a separator in quotes."
        ) from None
    cells = np.vectorize(str.strip, otypes=[object])(table.to_numpy())
    cells = cells[(cells != "").any(1)]
    # A spreadsheet pads its title with empty cells.
    if len(cells) > 1 and (cells[0, 1:] == "").all() and (cells[1, 1:] != "").any():
        cells = cells[1:]
    return cells[:, : np.flatnonzero((cells != "").any(0)).max(initial=0) + 1]


def columns_of(cells: np.ndarray, has_heading: bool) -> list[Column]:
    """The table's columns. NumPy's `savetxt` begins its heading with a #, which is dropped."""
    return [
        Column(number, column[0].lstrip("# ") if has_heading else None, column[has_heading:])
        for number, column in enumerate(cells.T, 1)
    ]
