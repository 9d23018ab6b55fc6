"""Whether the command has been asked to stop. Loops read that where stopping loses least.

Only the command line asks. In a Python call nothing here has an effect, and Ctrl-C raises KeyboardInterrupt as usual.
"""

import contextlib
import dataclasses
from collections.abc import Iterator


class Stopped(SystemExit):
    """A loop has met the request to stop. Typer would swallow a KeyboardInterrupt, and many a handler an Exception."""


@dataclasses.dataclass
class StopRequest:
    """Whether a signal has come, and whether a loop is running that will save its work when it sees that."""

    made: bool = False
    has_work_to_save: bool = False


stop_request = StopRequest()


def stop_if_requested() -> None:
    """Raise `Stopped` if the command has been asked to stop."""
    if stop_request.made:
        raise Stopped


@contextlib.contextmanager
def saving_before_a_stop(saves: bool = True) -> Iterator[None]:
    """Mark a loop that `saves` its work when it is asked to stop, so that it is given time to finish its step."""
    before = stop_request.has_work_to_save
    stop_request.has_work_to_save = saves
    try:
        yield
    finally:
        stop_request.has_work_to_save = before
