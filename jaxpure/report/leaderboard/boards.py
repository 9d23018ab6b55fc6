"""The leaderboard: entries ranked among those with the same data, norm and departures, on one page."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxpure.errors import InputError
from jaxpure.evaluation.verdicts import INCONCLUSIVE, NOT_RUN
from jaxpure.report.attack_checks import FAILED, FAILED_NOTE
from jaxpure.report.leaderboard.entry_files import Accuracy, Departure, Entry, entry_files_in, read_entries
from jaxpure.report.pages import Report, write_page
from jaxpure.report.paper_table import NOT_ADAPTIVE, NOT_ADAPTIVE_NOTE
from jaxpure.report.text import MISSING, Display, calls_text, scoring_name, seconds_text
from jaxpure.storage import files

PAGE = "leaderboard.html"
_DATASETS = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "imagenet": "ImageNet"}
_UNDECIDED = (NOT_RUN, INCONCLUSIVE, "failed")
"""A check may fail for one attack of an entry whose worst case another attack has cleared."""
_HEADER = ("rank", "defence", "classifier", "clean", "robust", "checks", "calls", "seconds", "attack calls")


class Cell(NamedTuple):
    """A cell's text, a smaller line below it, and the number that it is sorted by if it is numeric."""

    text: str
    below: str = ""
    order: float | None = None


class Board(NamedTuple):
    """The entries that can be compared, from the best down."""

    title: str
    departures: list[Departure]
    entries: list[Entry]

    @property
    def conditions(self) -> str:
        """A sentence on how the entries depart from the protocol."""
        listed = "; ".join(f"{_departure_text(each)} (protocol: {each.protocol})" for each in self.departures)
        return f"These entries depart from the protocol: {listed}." if listed else "These entries follow the protocol."

    @property
    def rows(self) -> list[list[Cell]]:
        """The cells of each entry."""
        return [_cells(entry, self._rank(entry)) for entry in self.entries]

    def _rank(self, entry: Entry) -> int | None:
        """Equal accuracies share a rank. One that is likely too high is unranked, and affects no other rank."""
        ahead = (other for other in self.entries if _is_ranked(other) and other.robust.value > entry.robust.value)
        return 1 + len(list(ahead)) if _is_ranked(entry) else None


def _departure_text(departure: Departure) -> str:
    value = scoring_name(departure.value) if departure.setting == "scoring" else departure.value
    return f"{departure.setting} {value}"


def _is_ranked(entry: Entry) -> bool:
    return entry.adaptive and not entry.failed_checks


def _accuracy(accuracy: Accuracy, marks: str = "") -> Cell:
    interval = f"[{100 * accuracy.low:.1f}, {100 * accuracy.high:.1f}]"
    return Cell(f"{100 * accuracy.value:.1f}{marks}", interval, accuracy.value)


def _checks(entry: Entry) -> Cell:
    if entry.failed_checks:
        return Cell("failed", ", ".join(entry.failed_checks))
    undecided = dict.fromkeys(f"{each.check} {each.result}" for each in entry.checks if each.result in _UNDECIDED)
    return Cell("partly passed", ", ".join(undecided)) if undecided or not entry.checks else Cell("passed")


def _cells(entry: Entry, rank: int | None) -> list[Cell]:
    cost, ensemble = entry.cost, entry.number_forward_passes
    return [
        Cell(str(rank or MISSING), order=rank),
        Cell(
            entry.name,
            ", ".join(filter(None, (f"ensemble of {ensemble}" * (ensemble > 1), entry.authors, entry.venue))),
        ),
        Cell(entry.architecture, "with additional data" if entry.additional_data else ""),
        _accuracy(entry.clean),
        _accuracy(entry.robust, NOT_ADAPTIVE * (not entry.adaptive) + FAILED * bool(entry.failed_checks)),
        _checks(entry),
        Cell(calls_text(cost.defence_calls), order=cost.defence_calls),
        Cell(seconds_text(cost.defence_seconds), cost.device, cost.defence_seconds),
        Cell(calls_text(cost.attack_calls), order=cost.attack_calls),
    ]


def _board(entries: list[Entry]) -> Board:
    first, data = entries[0], " or ".join(dict.fromkeys(_DATASETS.get(each.dataset, each.dataset) for each in entries))
    title = f"{data}, {first.threat_model.replace('Linf', 'L∞')} {first.eps}, protocol version {first.protocol_version}"
    if first.departures:
        title += ", but with " + ", ".join(map(_departure_text, first.departures))
    best_first = sorted(entries, key=lambda each: (not _is_ranked(each), -each.robust.value, -each.clean.value))
    return Board(title, first.departures, best_first)


def boards_of(entries: Sequence[Entry]) -> list[Board]:
    """The boards, those without departures first. An entry that is there twice counts once."""
    groups: dict[tuple[object, ...], list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        # Other data is identified by its departure, since one file may have several names.
        data = "" if any(each.setting == "data" for each in entry.departures) else entry.dataset
        threat = entry.threat_model != "Linf", entry.threat_model, entry.eps
        group = groups[len(entry.departures), -entry.protocol_version, data, *threat, *sorted(entry.departures)]
        group += [] if entry in group else [entry]
    return [_board(groups[key]) for key in sorted(groups)]


def _display(board: Board) -> Display:
    rows = [
        [f"{cell.text} {cell.below}".strip() if "[" in cell.below[:1] else cell.text for cell in row]
        for row in board.rows
    ]
    return Display("leaderboard", board.title, list(_HEADER), rows)


def build_leaderboard(sources: Sequence[Path], out: Path) -> Report:
    """Draw the entries of those files and folders as one page in `out`."""
    if out.is_file():
        raise InputError(f"{out} is a file, and the leaderboard needs a folder. Choose another --out.")
    files.refuse_unwritable(out)
    entries: list[Entry] = []
    for source in sources:
        if not (own := [entry for path in entry_files_in(source) for entry in read_entries(path)]):
            raise InputError(
                f"There is no leaderboard entry in {source}. 'jaxpure evaluate --protocol standard' writes one."
            )
        entries += own
    boards = boards_of(entries)
    notes = [FAILED_NOTE] * any(entry.failed_checks for entry in entries)
    notes += [NOT_ADAPTIVE_NOTE] * any(not entry.adaptive for entry in entries)
    write_page(out / PAGE, "leaderboard.html.j2", boards=boards, header=_HEADER, notes=notes)
    return Report(out / PAGE, [], list(map(_display, boards)), notes, False)
