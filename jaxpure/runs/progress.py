"""Showing a job's progress and its remaining time."""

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
    """Format seconds as h:mm:ss, with days if needed."""
    return str(datetime.timedelta(seconds=round(seconds)))


class Meter:
    """A display of progress and remaining time: a bar on a terminal, or a line every half minute in a log.

    Uncounted work, such as writing the report, may follow the last counted unit. The count is therefore hidden from the
    moment that it reaches its total until `finish` is called, and the bar pulses in the meantime.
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
        # The rate is measured from the first report, and excludes the time spent compiling.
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
        """Stop updating the bar, and leave it on the screen."""
        activity.count = ""
        if self._live.is_started:
            self._live.stop()

    def _count(self) -> str:
        """The count as text, or an empty string while the count is hidden."""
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
    """Yield a meter on standard error, which shows completion only after the block has ended without an error.

    The meter appears at its first `begin`, so that messages about loading can be printed before it.
    """
    with contextlib.closing(Meter(Console(stderr=True, markup=False, highlight=False), unit)) as shown:
        yield shown
        shown.finish()
