"""Errors that the command line shows as a message, without a traceback."""

import difflib
import site
import sysconfig
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path


class InputError(ValueError):
    """A file, flag or setting cannot be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """Work that began from valid input cannot go on. The command line exits with status 1."""


HOST_LOST = "A host of this job was lost or failed. Finished work is kept; the same command, on any hosts, goes on."


def choose(what: str, value: str, accepted: Collection[str]) -> str:
    """Return the accepted name that `value` spells in any letter case, or refuse and suggest the nearest."""
    name = value.strip().lower()
    if name in accepted:
        return name
    nearest = difflib.get_close_matches(name, list(accepted), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {what} {value!r}.{hint} Accepted: {', '.join(accepted)}.")


def choose_each(what: str, values: Iterable[str], accepted: Collection[str]) -> tuple[str, ...]:
    """`choose` for several values, in their order and without repeats."""
    return tuple(dict.fromkeys(choose(what, value, accepted) for value in values))


def refuse_oversized(name: object, size: int, limit: int) -> None:
    """Refuse what would expand to more than `limit` bytes."""
    if size > limit:
        raise InputError(f"{name} expands to {size / 2**30:.1f} GiB; the limit is {limit // 2**30} GiB.")


def line_of_user(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """The last line of the user's own code among the frames, with its file and number, or None if there is none."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    not_theirs = (*libraries, f"{Path(__file__).parent}/", "<")
    theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs) and Path(frame.filename).is_file()]
    return _described(theirs[-1]) if theirs else None


def _described(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}, line {frame.lineno}: {frame.line}"


def raised_by_user(error: BaseException) -> str | None:
    """The error with the last line of the user's own code that led to it, or None if there is no such line."""
    line = line_of_user(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        line = _described(traceback.FrameSummary(error.filename, error.lineno, "", line=error.text))
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return line and f"{summary}\n  {line}"


def cause_of(error: BaseException) -> str:
    """The error's first line, with the user's own line of code if there is one."""
    return raised_by_user(error) or f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
