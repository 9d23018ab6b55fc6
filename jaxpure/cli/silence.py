"""Saying what a command is doing whenever it has printed nothing for five seconds.

A terminal gets one line, which is redrawn in place and erased before any other output. A log gets a line each time.
"""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from jaxpure.activity import activity
from jaxpure.devices.stopping import stop_request
from jaxpure.runs.progress import duration

QUIET_SECONDS = 5.0
_REPEATS_AFTER = 1 / 120
"""A log repeats a status line after this fraction of the elapsed time: every 5 seconds in the first 10 minutes."""
_LONGEST_SILENCE = 60.0
_POLL_SECONDS = 0.1
_ERASE_LINE = "\r\x1b[K"


class Announcer:
    """Sees all of a command's output, and writes a status line to `stream` when there has been none for a while."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock, self._is_terminal = stream, clock, stream.isatty()
        self._began = self._printed = clock()
        self._is_mid_line = False
        self._shown, self._logged = "", set[str]()
        self._lock = threading.RLock()

    def write(self, stream: TextIO, text: str) -> int:
        """Write the command's own output to one of its streams."""
        with self._lock:
            if text:
                self.erase()
                self._printed, self._is_mid_line = self._clock(), not text.endswith("\n")
            return stream.write(text)

    def erase(self) -> None:
        """Erase the status line from the terminal, if it is shown."""
        if self._shown:
            self._shown = ""
            self._put(_ERASE_LINE)

    def _put(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed stream is for the command's own output to report.
            self._stream.write(text)
            self._stream.flush()

    def break_silence(self) -> None:
        """Say what is happening, if the command has been silent for long enough."""
        now, step = self._clock(), str(activity)
        patience = min(_REPEATS_AFTER * (now - self._began), _LONGEST_SILENCE) if step in self._logged else 0
        if now - self._printed < max(QUIET_SECONDS, patience) or stop_request.made:
            return
        with self._lock:
            line = f"[{duration(now - self._began)}] {step}" + (f": {activity.count}" if activity.count else "")
            start, self._is_mid_line = "\n" * self._is_mid_line, False
            if not self._is_terminal:
                self._printed = now
                self._logged.add(step)
                self._put(f"{start}{line}\n")
            elif line != self._shown:
                self._shown = line
                self._put(start + _ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])


class _Heard:
    """A stream whose writes go through an announcer."""

    def __init__(self, stream: TextIO, announcer: Announcer) -> None:
        self._stream, self._announcer = stream, announcer

    def write(self, text: str) -> int:
        return self._announcer.write(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def breaking_silences() -> Iterator[None]:
    """Within this block, a thread says on standard error what is happening after each silence."""
    if sys.stdout is None or sys.stderr is None:  # The command was started with a stream closed.
        yield
        return
    announcer, ended = Announcer(sys.stderr), threading.Event()

    def listen() -> None:
        while not ended.wait(_POLL_SECONDS):
            announcer.break_silence()

    thread = threading.Thread(target=listen, name="jaxpure-silence", daemon=True)
    # Output to a file does not end the silence of a terminal, nor the other way round.
    is_together = sys.stdout.isatty() == sys.stderr.isatty()
    out: Any = _Heard(sys.stdout, announcer) if is_together else sys.stdout
    err: Any = _Heard(sys.stderr, announcer)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            announcer.erase()
