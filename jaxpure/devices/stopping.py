"""Whether the command has been asked to stop. Loops check this at the points where stopping loses the least work.

Only the command line makes such a request. In a Python call this module has no effect, and Ctrl-C raises
KeyboardInterrupt as usual.
"""

import contextlib
import dataclasses
from collections.abc import Iterator


class Stopped(SystemExit):
    """Raised by a loop that has seen the request to stop.

    It is a SystemExit because Typer would swallow a KeyboardInterrupt, and many handlers would swallow an Exception.
    """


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
