"""Showing how far a job is, and how long it has left."""

import contextlib
import datetime
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jaxpure.activity import activity

_LOG_SECONDS = 30
_BAR_WIDTH = 24


def duration(seconds: float) -> str:
    """As h:mm:ss, with days if needed."""
    return str(datetime.timedelta(seconds=round(seconds)))


class Meter:
    """Progress and time left: a bar on a terminal, a line every half minute in a log.

    Work that is not counted may follow the last count, as a report does. So the count is withheld from the moment that
    it reaches its total until `finish`, and the bar then only pulses.
    """

    def __init__(self, console: Console, unit: str) -> None:
        self._console, self._unit = console, unit
        self._total, self._done, self._logged = 0, 0, time.monotonic()
        self._first: tuple[float, int] | None = None
        self._note, self._rate, self._is_finished = "", 0.0, False
        self._live = Live(console=console, get_renderable=self._drawn)

    def begin(self, total: int, unit: str | None = None) -> "Meter":
        """Start counting toward `total`."""
        self._unit = unit or self._unit
        self._total, self._done, self._logged = total, 0, time.monotonic()
        self._first, self._note, self._rate = None, "", 0.0
        activity.count = self._count()
        if self._console.is_terminal:
            self._live.start()
        return self

    def __call__(self, amount: int) -> None:
        self.reach(self._done + amount)

    def reach(self, done: int, note: str = "") -> None:
        """Set the count, with a note to show beside it."""
        self._done, self._note, now = done, note, time.monotonic()
        # The rate is taken from the first report on, and without the time that goes into compiling.
        working = now - activity.compiled_for
        self._first = self._first or (working, self._done)
        self._rate = (self._done - self._first[1]) / max(working - self._first[0], 1e-9)
        activity.count = self._count()
        if activity.count and not self._console.is_terminal and now - self._logged > _LOG_SECONDS:
            self._logged = now
            self._console.print(activity.count)

    def finish(self) -> None:
        """Show the last count, now that no work remains."""
        self._is_finished = True
        if self._total and not self._console.is_terminal:
            self._console.print(self._count())

    def close(self) -> None:
        """Leave the bar as it stands."""
        activity.count = ""
        if self._live.is_started:
            self._live.stop()

    def _count(self) -> str:
        """The count in words, or nothing while it is withheld."""
        left = self._total - self._done
        if not self._total or (left <= 0 and not self._is_finished):
            return ""
        parts = [f"{self._done:,}/{self._total:,} {self._unit}", self._note]
        if left > 0 and self._rate > 0:
            parts += [f"{self._rate:,.1f}/s", f"{duration(left / self._rate)} left"]
        return ", ".join(filter(None, parts))

    def _drawn(self) -> RenderableType:
        count, row = self._count(), Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self._total if count else None, self._done, _BAR_WIDTH), Text(count))
        if self._is_finished:
            return row if count else Text()
        return Group(row, Text(str(activity), no_wrap=True, overflow="ellipsis"))


@contextlib.contextmanager
def meter(unit: str) -> Iterator[Meter]:
    """A meter on standard error, which reads complete only once the block has ended without an error.

    It shows from its first `begin`, so that loading can print before it.
    """
    with contextlib.closing(Meter(Console(stderr=True, markup=False, highlight=False), unit)) as shown:
        yield shown
        shown.finish()
