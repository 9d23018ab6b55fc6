"""What the commands print. Text is never read as markup, so users' names stay text."""

import contextlib
import datetime
import time
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

_LOG_SECONDS = 30


def say(text: str) -> None:
    """Print a line unwrapped, so that paths can be copied."""
    print(text, flush=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table; in a log file, at its natural width."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def duration(seconds: float) -> str:
    """As h:mm:ss, with days if needed."""
    return str(datetime.timedelta(seconds=round(seconds)))


class Meter:
    """Progress and time left: a bar on a terminal, a line every half minute in a log."""

    def __init__(self, bar: Progress, unit: str) -> None:
        self._bar, self._unit, self._task = bar, unit, bar.add_task("compiling", total=None)
        self.begin(0)

    def begin(self, total: int, unit: str | None = None) -> "Meter":
        """Start counting toward `total`."""
        self._unit = unit or self._unit
        self._total, self._done, self._logged = total, 0, time.monotonic()
        self._first: tuple[float, int] | None = None
        self._bar.update(self._task, total=total or None, completed=0)
        return self

    def __call__(self, amount: int) -> None:
        self.reach(self._done + amount)

    def reach(self, done: int, note: str = "") -> None:
        """Set the count, with a note to show beside it."""
        self._done, now = done, time.monotonic()
        # The first report includes compiling, so the rate is taken from there on.
        self._first = self._first or (now, self._done)
        status = f"{self._unit}, {note}" if note else self._unit
        if self._done > self._first[1]:
            rate = (self._done - self._first[1]) / max(now - self._first[0], 1e-9)
            status += f", {rate:,.1f}/s, {duration((self._total - self._done) / rate)} left"
        self._bar.update(self._task, completed=self._done, description=status)
        if self._bar.disable and (now - self._logged > _LOG_SECONDS or self._done == self._total):
            self._logged = now
            self._bar.console.print(f"{self._done:,}/{self._total:,} {status}")


@contextlib.contextmanager
def meter(unit: str) -> Iterator[Meter]:
    """A meter on standard error."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        yield Meter(bar, unit)
