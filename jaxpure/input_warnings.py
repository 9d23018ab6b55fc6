"""Warnings about a job's models and images, which a run stores so that its page and its tables show them."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")
_collected: contextvars.ContextVar[list[str]] = contextvars.ContextVar("input warnings")


def warn_of_input(text: str) -> None:
    """Log a warning that a reader of the results should see, and add it to those that are being collected."""
    collected = _collected.get([])
    if text not in collected:
        collected.append(text)
        _log.warning("%s", text)


def report_misfit(finding: str, advice: str, *, is_stated: bool) -> None:
    """The images contradict a setting. Refuse a guess with the `advice`, and obey the user's value with a warning."""
    if not is_stated:
        raise InputError(f"{finding} {advice}")
    warn_of_input(f"{finding} The run keeps the setting that it was given.")


@contextlib.contextmanager
def collecting_input_warnings() -> Iterator[list[str]]:
    """Yield the list that the warnings of this block go into."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)
