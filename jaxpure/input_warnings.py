"""Warnings about a job's models and images. A run stores them, so that its report and its tables can show them."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_collected: contextvars.ContextVar[list[str]] = contextvars.ContextVar("input warnings")


def warn_of_input(text: str) -> None:
    """Log a warning that a reader of the results should see, and add it to the warnings that are being collected."""
    collected = _collected.get([])
    if text not in collected:
        collected.append(text)
        _log.warning("%s", text)


def report_misfit(finding: str, advice: str, *, is_stated: bool) -> None:
    """Report that the images contradict a setting.

    If jaxpure guessed the setting, raise an error with the `advice`. If the user stated it, only warn.
    """
    if not is_stated:
        raise InputError(f"{finding} {advice}")
    warn_of_input(f"{finding} The run continues with the setting that you gave.")


@contextlib.contextmanager
def collecting_input_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the warnings which `warn_of_input` gives within the block."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)
