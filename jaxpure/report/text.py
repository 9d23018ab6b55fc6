"""Numbers and tables as text."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure.settings import as_text
from jaxpure.storage import files

MISSING = "–"

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", MISSING: "--"}
    | {"ε": r"$\varepsilon$", "ρ": r"$\rho$", "→": r"$\to$", "≤": r"$\le$", "≥": r"$\ge$", "<": "$<$", ">": "$>$"}
    | {"σ": r"$\sigma$", "α": r"$\alpha$", "±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$"}
    | {"∞": r"$\infty$", "|": r"\textbar{}", "\n": " ", "\r": " "}
)


def escaped(text: str) -> str:
    """Escape text, so that LaTeX prints it and never runs it. A flag's two hyphens are kept from joining in a dash."""
    return "{}".join(part.translate(_LATEX) for part in re.split("(?<=-)(?=-)", text))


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


def threat(norm: str, budget: float) -> str:
    """Format a threat model, as in "L∞ 8/255"."""
    return f"{'L∞' if norm == 'linf' else 'L2'} {as_text(budget)}"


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


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Shorten names such as "defences/mine.py:make" to "mine:make", unless two of them would become equal."""
    short = {name: re.sub(r"^(?:[^=]*/)?([^/=]*)\.py:", r"\1:", name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def size_text(epsilon: float) -> str:
    """Format an injection's ε, where 0 stands for the tangent."""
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

    @classmethod
    def of_columns(cls, name: str, title: str, columns: Mapping[str, Iterable[Any]]) -> "Display":
        """Make a table from each heading's cells."""
        return cls(name, title, list(columns), [list(map(str, row)) for row in zip(*columns.values(), strict=True)])

    @property
    def footnotes(self) -> list[str]:
        """The notes, and then the warnings."""
        return [*self.notes, *(f"Warning: {text}" for text in self.warnings)]

    def latex(self) -> str:
        """A `tabular` for the booktabs package, with the notes under its last rule."""
        across = rf"\multicolumn{{{len(self.header)}}}{{p{{0.9\linewidth}}}}"
        notes = [rf"{across}{{\footnotesize {escaped(note)}}} \\" for note in self.footnotes]
        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in [self.header, *self.rows])
        opening = [f"% {escaped(self.title)}", rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", r"\toprule"]
        return "\n".join([*opening, header, r"\midrule", *rows, r"\bottomrule", *notes, r"\end{tabular}", ""])
