"""Showing how far a job is, and how long it has left."""

import contextlib
import datetime
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_LOG_SECONDS = 30


def duration(seconds: float) -> str:
    """As h:mm:ss, with days if needed."""
    return str(datetime.timedelta(seconds=round(seconds)))


class Meter:
    """Progress and time left: a bar on a terminal, a line every half minute in a log."""

    def __init__(self, bar: Progress, unit: str) -> None:
        self._bar, self._unit, self._task = bar, unit, bar.add_task("compiling", total=None)
        self._total, self._done, self._logged = 0, 0, time.monotonic()
        self._first: tuple[float, int] | None = None

    def begin(self, total: int, unit: str | None = None) -> "Meter":
        """Start counting toward `total`."""
        self._unit = unit or self._unit
        self._total, self._done, self._logged = total, 0, time.monotonic()
        self._first = None
        self._bar.update(self._task, total=total or None, completed=0)
        self._bar.start()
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
    """A meter on standard error. It shows from its first `begin`, so that loading can print before it."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    try:
        yield Meter(bar, unit)
    finally:
        bar.stop()
