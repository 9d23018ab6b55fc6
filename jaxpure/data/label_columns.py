"""Deciding which row of a label table is its heading, and which columns hold the labels, the ids and the file names."""

import logging
import re
from collections.abc import Collection, Sequence

import numpy as np

from jaxpure.data.pairing import bare_name
from jaxpure.data.pictures import SUFFIXES
from jaxpure.data.tables import Column, as_numbers
from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_PLAIN_LABEL = ("label", "labels", "class")
_ABOUT_LABELS = re.compile(r"label|class|target|categor|truth|true|^(y|gt)$", re.IGNORECASE)
_ABOUT_IDS = re.compile(r"(unnamed: \d+|(image|img|file|sample|row)?[ _-]?(id|idx|index|no\.?|number)?)", re.IGNORECASE)


def is_headed_as_labels(column: Column) -> bool:
    """Whether the heading has a word such as label, class or target in it."""
    return bool(_ABOUT_LABELS.search(column.heading or ""))


def is_plain_label(column: Column) -> bool:
    """Whether the heading is simply label or class."""
    return str(column).casefold() in _PLAIN_LABEL


def _is_headed_as_ids(column: Column) -> bool:
    """Whether the heading is id, index or the like, or is empty, as pandas leaves that of its index."""
    return column.heading is not None and bool(_ABOUT_IDS.fullmatch(column.heading))


def _share_of_file_names(column: Column) -> float:
    return float(np.mean([str(cell).lower().endswith(SUFFIXES) for cell in column.cells]))


def has_heading(cells: np.ndarray, chosen: str | None, *, first_row_is_spare: bool) -> bool:
    """Whether the first row is a heading. `first_row_is_spare` says that the row cannot belong to any image."""
    if len(cells) < 2 or any(cell.lower().endswith(SUFFIXES) for cell in cells[0]):
        return False
    first, below = cells[0], cells[1:]
    is_text = np.isnan(as_numbers(first))
    if chosen == "0" and chosen in first:  # pandas gives an unnamed column this heading.
        return True
    if any(not np.isnan(as_numbers(column)).any() for column in below.T[is_text]):
        return True
    if len(first) > 1 and list(first) == list(map(str, range(len(first)))):
        return first_row_is_spare
    if not is_text.all() or (below == first).any():
        return False
    return first_row_is_spare or any(cell.casefold() in (*_PLAIN_LABEL, (chosen or "").casefold()) for cell in first)


def chosen_column(source: object, columns: Sequence[Column], chosen: str) -> Column:
    """The column that --label-column names, by its number from 1 or by its heading in any letter case."""
    if chosen.isdecimal() and 1 <= int(chosen) <= len(columns):
        return columns[int(chosen) - 1]
    found = [column for column in columns if column.heading == chosen] or [
        column for column in columns if (column.heading or "").casefold() == chosen.casefold()
    ]
    if len(found) != 1:
        raise InputError(
            f"{source} has {'several columns' if found else 'no column'} named {chosen!r}. Give --label-column a "
            f"heading, or a number from 1 to {len(columns)}. The columns are {', '.join(map(str, columns))}."
        )
    return found[0]


def without_ids(columns: Sequence[Column]) -> list[Column]:
    """The columns that neither number nor name the images. The only column of a table is always kept."""
    if len(columns) == 1:
        return list(columns)
    kept = [column for column in columns if not (_is_headed_as_ids(column) or _share_of_file_names(column) > 0.5)]
    if len(kept) > 1 and kept[0].number == 1 and kept[0].is_distinct and not is_headed_as_labels(kept[0]):
        first, *others = kept
        # With one image of each class, the labels are as distinct as the ids.
        is_only_key = any(is_headed_as_labels(other) or not other.is_distinct for other in others)
        if is_only_key or np.all(np.diff(first.numbers) == 1):
            return others
    return kept


def only_label_column(source: object, columns: Sequence[Column]) -> Column:
    """Return the only column that can hold the labels. If several can, the user must choose one."""

    def can_hold_labels(column: Column) -> bool:
        known = column.numbers[np.isfinite(column.numbers)]
        return bool(np.all(known == known.round())) if len(known) else not column.is_distinct

    candidates = [column for column in columns if is_headed_as_labels(column) or can_hold_labels(column)]
    candidates = candidates or list(columns)
    if not candidates:
        raise InputError(
            f"{source} seems to contain only file names and ids. If it has a column of labels, name that column with "
            "--label-column."
        )
    return one_of(source, candidates)


def one_of(source: object, candidates: Sequence[Column]) -> Column:
    """Return the only candidate, or the one headed label or class if no other heading suggests labels."""
    headed = [column for column in candidates if is_headed_as_labels(column)]
    if len(headed) == 1 and is_plain_label(headed[0]):
        return headed[0]
    if len(candidates) > 1:
        listed = ", ".join(map(str, headed if len(headed) > 1 else candidates))
        raise InputError(
            f"Several columns of {source} could hold the labels: {listed}. Choose one with --label-column."
        )
    return candidates[0]


def rows_in_order(source: object, others: Sequence[Column], *, labels_are_distinct: bool) -> np.ndarray | slice:
    """Find the table's row for each image of an array. `others` are the columns that do not hold labels.

    Ids that are consecutive numbers, in any order, are treated as the images' positions. Other ids do not affect the
    order.
    """
    ids = [column for column in others if _is_headed_as_ids(column) and column.heading]
    ids = ids or [column for column in others if column.number == 1 or (len(others) == 1 and not column.heading)]
    ids = [column for column in ids if column.is_whole and not is_headed_as_labels(column)]
    positions = [column for column in ids if np.all(np.diff(np.sort(column.numbers)) == 1)]
    if len({np.argsort(column.numbers).tobytes() for column in positions}) > 1:
        raise InputError(
            f"The columns {' and '.join(map(str, positions))} of {source} number the images in different orders. "
            "Keep only the column that gives each image's position."
        )
    if not positions or np.all(np.diff(positions[0].numbers) == 1):
        return slice(None)
    if labels_are_distinct and not _is_headed_as_ids(positions[0]):
        raise InputError(
            f"Column {positions[0]} of {source} could hold either each image's position or a second label. If it "
            "holds the positions, give it the heading 'id'. Otherwise, remove it."
        )
    _log.info("Ordering the rows of %s by its column %s.", source, positions[0])
    return np.argsort(positions[0].numbers)


def name_column(source: object, columns: Sequence[Column], bare_names: Collection[str]) -> Column | None:
    """Return the column that names the most image files, or None if no column names any."""

    def fit(column: Column) -> tuple[int, float, bool, bool]:
        named = len({name for name in map(bare_name, column.cells) if name in bare_names})
        return named, _share_of_file_names(column), not is_headed_as_labels(column), column.heading != ""

    fits = {column: fit(column) for column in columns}
    best = [column for column in columns if fits[column][0] and fits[column] == max(fits.values())]
    if len({tuple(map(bare_name, column.cells)) for column in best}) > 1:
        raise InputError(
            f"The columns {' and '.join(map(str, best))} of {source} could each hold the images' file names. Write "
            "the file names with their suffix, or name the column of labels with --label-column."
        )
    return max(best, key=lambda column: len(set(column.cells)), default=None)
