"""Writing files atomically, and allowing only one process at a time to write to a folder."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError
from jaxpure.storage import locks

_PARTIAL = ".partial-"
_LOCK = ".lock"
_unfinished: set[Path] = set()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path at which to create a file or folder. On success, it is flushed and renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}{path.suffix}")
    _unfinished.add(partial)
    try:
        yield partial
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        partial.replace(path)
    finally:
        _remove(partial)
        _unfinished.discard(partial)


def remove_unfinished_files() -> None:
    """Remove the files that `atomic` is still writing.

    Folders are kept, since their writer could otherwise still publish an incomplete folder.
    """
    for partial in list(_unfinished):
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lock `folder` against other processes, and remove any partial files that a killed process left in it."""
    try:
        lock = locks.acquired(folder / _LOCK, wait=False)
    except TimeoutError:
        raise InputError(
            f"Another process is writing to {folder}. Wait for it to finish, or choose another --out."
        ) from None
    with lock:
        for partial in list(folder.rglob(f"{_PARTIAL}*")):
            _remove(partial)
        yield


def refuse_unwritable(folder: Path) -> None:
    """Refuse an output folder that cannot be created or written to. This check does not create anything."""
    whole = folder.absolute()
    nearest = next(path for path in (whole, *whole.parents) if os.path.lexists(path))
    # A file in the folder's own place is refused by each command, which knows what it expects there.
    if nearest != whole and not nearest.is_dir():
        raise InputError(f"{folder} cannot be created, because {nearest} is not a folder. Choose another --out.")
    if nearest.is_dir() and not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"The folder {nearest} is not writable. Choose another --out.")


def marked(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Keep a hidden file with a unique name in `folder` for the duration of the block."""
    return tempfile.NamedTemporaryFile(prefix=_PARTIAL, dir=folder)


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Convert a failed write in Orbax, whose storage layer raises a ValueError, to the OSError that caused it."""
    try:
        yield
    except ValueError as error:
        if not (code := re.search(r"os_error_code='(\d+)", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def visible(folder: Path) -> list[Path]:
    """List a folder's entries in sorted order, without hidden ones. The list is empty if the folder does not exist."""
    return sorted(folder.glob("[!.]*"))


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any] | list[Any]) -> None:
    """Write a JSON object or list atomically."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json_value(path: Path) -> Any:
    """Read a JSON file of any content."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def refuse_other_format(path: Path, content: Mapping[str, Any], newest: int) -> None:
    """Refuse a file's content unless its `format` is one that this version of jaxpure can read."""
    if content.get("format") not in range(1, newest + 1):
        raise InputError(
            f"{path} has format {content.get('format')}, but this version of jaxpure reads only formats up to "
            f"{newest}. If a newer version wrote the file, upgrade jaxpure."
        )


def read_json(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object, and check its `format` if `newest_format` is given."""
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a JSON object, not a {type(content).__name__}.")
    if newest_format:
        refuse_other_format(path, content, newest_format)
    return content


def sha256(path: Path) -> str:
    """The file's SHA-256 in hexadecimal."""
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
