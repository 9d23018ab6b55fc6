"""Tables as LaTeX that keeps within the line, in a page of one column or of two."""

import itertools
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from jaxpure.report.text import MISSING, Display

_GREEK = {
    letter: rf"$\{name.replace('lamda', 'lambda').replace('epsilon', 'varepsilon')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
    for name in [unicodedata.name(letter).split()[-1].lower()]
}
_GREEK |= {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", MISSING: "--"}
    | {"→": r"$\to$", "≤": r"$\le$", "≥": r"$\ge$", "<": "$<$", ">": "$>$", "≈": r"$\approx$", "−": "$-$"}
    | {"±": r"$\pm$", "×": r"$\times$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "§": r"\S{}", "ℓ": r"$\ell$"}
    | {"∞": r"$\infty$", "|": r"\textbar{}", "\n": " ", "\r": " ", "\t": " "}
    | _GREEK
)
_INTERVAL = re.compile(r"(\S+) (\[[^\]]*\])(.*)")
_LONGEST_CELL, _LONGEST_HEADING_LINE = 18, 10
"""A longer text is wrapped."""
_MOST_LINES, _WRAPPED_LINE = 44, 10
"""The most lines in a block, after which the page may break, and the wide letters that fit a wrapped line."""


def escaped(text: str) -> str:
    """Escape text, so that LaTeX prints it and never runs it. A flag's two hyphens are kept from joining in a dash."""
    return "{}".join(part.translate(_LATEX) for part in re.split("(?<=-)(?=-)", text))


def _breakable(text: str) -> str:
    """Escape text, and let a line end after the separators of a name, or within a long run of letters."""
    marked = re.sub(r"[^\s:/_=]{16,}", lambda run: "\0".join(textwrap.wrap(run[0], 8)), text)
    return r"\allowbreak{}".join(map(escaped, re.split(r"\0|(?<=[:/_=])(?=\S)", marked)))


def _stacked(lines: Sequence[str], align: str) -> str:
    return lines[0] if len(lines) == 1 else rf"\begin{{tabular}}{align}" + r"\\{}".join(lines) + r"\end{tabular}"


def _heading_lines(heading: str) -> list[str]:
    """Break a heading between words, so that it is little wider than the numbers below it."""
    lines: list[str] = []
    for word in re.split(r"(?<!\bEOT) |(?<=\w{6}-)", heading):
        if lines and len(lines[-1]) + len(word) < _LONGEST_HEADING_LINE and not lines[-1].endswith((",", "-")):
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [line.removesuffix(",") for line in lines]


class _Table:
    """The layout of a `Display`. Its key columns are repeated in each block of its other columns."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._groups = list(display.groups) or [""] * len(display.header)
        self._keys = list(range(1 if display.has_sections else 0, display.keys))

    def _cells(self, column: int) -> list[str]:
        return [row[column] for row in self._display.rows]

    def _is_wrapped(self, column: int) -> bool:
        is_text = (cell for cell in self._cells(column) if column in self._keys or not _INTERVAL.fullmatch(cell))
        return any(len(cell) > _LONGEST_CELL for cell in is_text)

    def _width(self, columns: Sequence[int]) -> float:
        """Roughly how many characters wide the columns are. An interval has its own line, in smaller type."""

        def of_cell(cell: str) -> float:
            return 0.75 * len(found[2]) if (found := _INTERVAL.fullmatch(cell)) else min(len(cell), _LONGEST_CELL)

        return sum(
            1.5 + max([*map(of_cell, self._cells(column)), *map(len, _heading_lines(self._display.header[column]))])
            for column in columns
        )

    def _blocks(self) -> list[list[int]]:
        """Divide the columns after the keys. A group stays together if it can, and a narrow one joins its neighbour."""
        room = self._display.latex_width - self._width(self._keys)
        blocks: list[list[int]] = [[]]
        others = range(self._display.keys, len(self._display.header))
        for title, own in itertools.groupby(others, self._groups.__getitem__):
            group = list(own)
            for columns in [group] if title and self._width(group) <= room else [[column] for column in group]:
                if self._width(blocks[-1]) > room / 3 and self._width(blocks[-1] + columns) > room:
                    blocks.append([])
                blocks[-1] += columns
        if len(blocks) > 1 and self._width(blocks[-1]) <= room / 3:
            blocks[-2:] = [blocks[-2] + blocks[-1]]
        return blocks

    def _row_ranges(self, columns: Sequence[int]) -> Iterator[range]:
        """Divide the rows into parts that fit a page."""
        wrapped, start, lines = list(filter(self._is_wrapped, columns)), 0, 0
        for place, row in enumerate(self._display.rows):
            of_intervals = 2 if any(_INTERVAL.fullmatch(row[column]) for column in columns) else 1
            own = max([of_intervals, *(math.ceil(len(row[column]) / _WRAPPED_LINE) for column in wrapped)])
            if lines and lines + own > _MOST_LINES:
                yield range(start, place)
                start, lines = place, 0
            lines += own
        yield range(start, len(self._display.rows))

    def _cell(self, row: int, column: int) -> str:
        text = self._display.rows[row][column]
        if self._is_wrapped(column):
            return rf"\raggedright\arraybackslash {_breakable(text)}"
        found = None if column in self._keys else _INTERVAL.fullmatch(text)
        value, interval, marks = found.groups() if found else (text, "", "")
        value = rf"\textbf{{{escaped(value)}}}" if (row, column) in self._display.bold else escaped(value)
        lines = [value + escaped(marks), *([rf"\raisebox{{0.7ex}}{{\tiny {escaped(interval)}}}"] if interval else [])]
        return _stacked(lines, "[t]{@{}c@{}}")

    def _header(self, columns: Sequence[int]) -> Iterator[str]:
        titles, rules, start = [], [], 1
        for title, own in itertools.groupby(columns, self._groups.__getitem__):
            count = len(list(own))
            titles.append(rf"\multicolumn{{{count}}}{{c}}{{{escaped(title)}}}")
            rules += [rf"\cmidrule(lr){{{start}-{start + count - 1}}}"] if title else []
            start += count
        if rules:
            yield " & ".join(titles) + r" \\ " + "".join(rules)
        headings = (list(map(escaped, _heading_lines(self._display.header[column]))) for column in columns)
        yield "{}" + " & ".join(_stacked(lines, "[b]{@{}c@{}}") for lines in headings) + r" \\"

    def _tabular(self, rows: range, columns: Sequence[int]) -> Iterator[str]:
        kinds = ("p{9em}" if self._is_wrapped(each) else "l" if each in self._keys else "c" for each in columns)
        yield r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{@{{}}{''.join(kinds)}@{{}}}}"
        yield r"\toprule"
        yield from self._header(columns)
        for row in rows:
            first = self._display.rows[row][0]
            begins_section = self._display.has_sections and (row == rows[0] or first != self._display.rows[row - 1][0])
            yield from [r"\midrule"] if begins_section or row == rows[0] else []
            if begins_section:
                yield rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{\emph{{{escaped(first)}}}}} \\"
            yield "{}" + " & ".join(self._cell(row, column) for column in columns) + r" \\"
        yield r"\bottomrule"
        yield r"\end{tabular}}\par\smallskip"

    def lines(self) -> Iterator[str]:
        """The table, and then its notes."""
        yield f"% {escaped(self._display.title)}"
        yield "% Needs booktabs, and graphicx to keep within the line."
        yield r"\begingroup\footnotesize\centering\setlength{\tabcolsep}{3pt}"
        yield r"\providecommand{\resizebox}[3]{#3}\providecommand{\arraybackslash}{\let\\\tabularnewline}"
        for columns in ([*self._keys, *block] for block in self._blocks()):
            for rows in self._row_ranges(columns):
                yield from self._tabular(rows, columns)
        if notes := " ".join(_breakable(note).replace("dagger$ ", "dagger$~") for note in self._display.footnotes):
            yield rf"{{\scriptsize\raggedright {notes}\par}}"
        yield r"\endgroup"


def latex(display: Display) -> str:
    """The table for the booktabs package. Columns that do not fit, and further rows, continue in blocks below."""
    return "\n".join([*_Table(display).lines(), ""])
