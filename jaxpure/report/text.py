"""Numbers and tables as text."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.runs.warnings import TableWarning, warning_texts
from jaxpure.settings import as_text
from jaxpure.storage import files
from jaxpure.threats.norms import NORMS

MISSING = "–"
_BOLD_NOTE = "Bold marks the highest accuracy in each column, among the results that can be compared."
COLUMN_WIDTH, PAGE_WIDTH = 72, 110
"""The widths, in characters, at which a table stays legible in one column of a paper and across its page."""


def number(value: float) -> str:
    """Format a value with three significant digits, or as a whole number from 100 up."""
    if not math.isfinite(value):
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def percent(value: float) -> str:
    """Format a fraction as a percentage."""
    return f"{value:.1%}" if math.isfinite(value) else MISSING


def points(value: float) -> str:
    """Format a difference of fractions in percentage points."""
    return f"{100 * value:+.1f}" if math.isfinite(value) else MISSING


def signed(value: float) -> str:
    """Format a difference as `number` does, with its sign."""
    return "+" * bool(0 < value < math.inf) + number(value)


def threat(norm: str, budget: float | None = None) -> str:
    """Format a threat model, as in "L∞ 8/255", or its norm alone."""
    return NORMS[norm].title + ("" if budget is None else f" {as_text(budget)}")


def scoring_name(scoring: str) -> str:
    """A scoring's displayed name. `worst` is shown as "all-samples", to keep it apart from the worst case."""
    return "all-samples" if scoring == "worst" else scoring


def whole(value: float) -> str:
    """Format a value as a whole number."""
    return f"{value:.0f}" if math.isfinite(value) else MISSING


def estimate(row: Any, name: str, style: Any = number) -> str:
    """Format a table row's value with its interval, as in 26.2 [25.9, 26.5]."""
    value, low, high = (row[name + suffix] for suffix in ("", "_low", "_high"))
    return f"{style(value)} [{style(low)}, {style(high)}]" if math.isfinite(low) else style(value)


def estimates(table: pd.DataFrame, name: str, style: Any = number) -> list[str]:
    """The `estimate` of a column in every row of a table."""
    return [estimate(row, name, style) for _, row in table.iterrows()]


def count_of(count: int, noun: str = "image") -> str:
    """Format a count with its noun, as in "1 image" or "4 images"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def counted_range(counts: pd.Series, noun: str = "image") -> str:
    """Format the range of some counts, as in "4 images", or "2 to 4 images" if they differ."""
    fewest, most = counts.min(), counts.max()
    return count_of(most, noun) if fewest == most else f"{fewest:,} to {count_of(most, noun)}"


def seconds_text(seconds: float | None) -> str:
    """Format a time with two significant digits, or three from 10 seconds up."""
    if seconds is None or not 0 < seconds < 10:
        return MISSING if seconds is None else number(seconds)
    return np.format_float_positional(seconds, precision=2, fractional=False, trim="-")


def calls_text(calls: float | None) -> str:
    """Format a number of network calls, which may not be known."""
    return MISSING if pd.isna(calls) else f"{calls:,.0f}"


def size_text(epsilon: float) -> str:
    """Format an injection's ε, where 0 denotes the tangent."""
    return f"ε = {epsilon:g}" if epsilon else "ε → 0"


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    files.write_text(path, table.to_csv(index=False, float_format="%.7g", lineterminator="\n"))


@dataclasses.dataclass(frozen=True)
class Display:
    """A table ready to read: in the terminal, on the page and in LaTeX."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    """Remarks that must stay with the table when it is copied on its own."""
    warnings: Sequence[str] = ()
    keys: int = 1
    """How many columns at the left identify a row."""
    groups: Sequence[str] = ()
    """A title for each column, which neighbours with the same title share. It is empty for a column in no group."""
    bold: Collection[tuple[int, int]] = ()
    """The row and the column of each cell whose value is in bold."""
    has_sections: bool = False
    """Whether LaTeX shows the first column as headings between the rows."""
    latex_width: int = PAGE_WIDTH

    @classmethod
    def of_columns(cls, name: str, title: str, columns: Mapping[str, Iterable[Any]], keys: int = 1) -> "Display":
        """Make a table from each heading's cells."""
        rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
        return cls(name, title, list(columns), rows, keys=keys)

    @property
    def typeset_notes(self) -> list[str]:
        """The notes for the page and for LaTeX, which unlike the terminal show bold values."""
        return [*self.notes, *[_BOLD_NOTE] * bool(self.bold)]

    @property
    def footnotes(self) -> list[str]:
        """The typeset notes, and then the warnings."""
        return [*self.typeset_notes, *(f"Warning: {text}" for text in self.warnings)]

    @property
    def full_header(self) -> list[str]:
        """Each heading with its group's title on a line above it, for a table that has one row of headings."""
        groups = self.groups or [""] * len(self.header)
        return [f"{group}\n{heading}".lstrip() for group, heading in zip(groups, self.header, strict=True)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's title, with its number of columns."""
        return [(title, len(list(columns))) for title, columns in itertools.groupby(self.groups)]

    def with_notes(self, remarks: Iterable[str], table_warnings: Iterable[TableWarning]) -> "Display":
        """The table with more notes, and with the warnings that are about it."""
        warnings = warning_texts(table_warnings, self.name)
        return dataclasses.replace(self, notes=[*self.notes, *remarks], warnings=warnings)
