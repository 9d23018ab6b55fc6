"""Errors that the command line shows as a message, without a traceback."""

import difflib
import site
import sysconfig
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path


class InputError(ValueError):
    """The error that jaxpure raises when a file, a flag, a setting or an argument cannot be used.

    The message says what is wrong and, where possible, how to correct it. `InputError` is a subclass of `ValueError`.
    The command line prints the message without a traceback and exits with status 2.

    Examples:
        >>> import jaxpure
        >>> try:
        ...     jaxpure.load_purifier("jpg")
        ... except jaxpure.InputError as error:
        ...     print(str(error).partition(" Accepted")[0])
        Unknown purifier 'jpg'. Did you mean 'jpeg'?
    """


class RunError(RuntimeError):
    """A run that began with valid input cannot continue. The command line exits with status 1."""


HOST_LOST = (
    "One of this job's hosts failed or stopped responding. The finished work is saved. To resume, run the same "
    "command again, on any number of hosts."
)


def choose(what: str, value: str, accepted: Collection[str]) -> str:
    """Return the accepted name that matches `value` in any letter case, or raise an error that suggests the nearest."""
    name = value.strip().lower()
    if name in accepted:
        return name
    nearest = difflib.get_close_matches(name, list(accepted), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {what} {value!r}.{hint} Accepted: {', '.join(accepted)}.")


def choose_each(what: str, values: Iterable[str], accepted: Collection[str]) -> tuple[str, ...]:
    """Apply `choose` to several values, and return the names in the same order without duplicates."""
    return tuple(dict.fromkeys(choose(what, value, accepted) for value in values))


def refuse_oversized(name: object, size: int, limit: int) -> None:
    """Refuse data whose expanded `size` is more than `limit` bytes."""
    if size > limit:
        raise InputError(f"{name} expands to {size / 2**30:.1f} GiB; the limit is {limit // 2**30} GiB.")


def line_of_user(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """Describe the last frame that is in the user's own code, by its file, line number and text, or return None."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    not_theirs = (*libraries, f"{Path(__file__).parent}/", "<")
    theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs) and Path(frame.filename).is_file()]
    return _described(theirs[-1]) if theirs else None


def _described(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}, line {frame.lineno}: {frame.line}"


def raised_by_user(error: BaseException) -> str | None:
    """Describe the error with the last line of the user's code that led to it. Return None if there is no such line."""
    line = line_of_user(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        line = _described(traceback.FrameSummary(error.filename, error.lineno, "", line=error.text))
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return line and f"{summary}\n  {line}"


def cause_of(error: BaseException) -> str:
    """Return the first line of the error's message, followed by the user's line of code that led to it, if any."""
    return raised_by_user(error) or f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
