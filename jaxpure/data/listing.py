"""Finding the files below a folder."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jaxpure.data.pictures import FORMAT_NAMES, SUFFIXES
from jaxpure.errors import InputError
from jaxpure.input_warnings import warn_of_input

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini", "icon\r"}


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths so that 2 comes before 10, ignoring letter case."""

    def key(path: Path) -> list[int | str]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix().casefold())]

    return sorted(paths, key=key)


def is_picture(path: Path) -> bool:
    """Whether the path has the suffix of an image file."""
    return path.suffix.lower() in SUFFIXES


def entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden files and those that archivers and file managers leave behind."""
    found = [path for path in folder.iterdir() if not (path.name[0] == "." or path.name.casefold() in _LITTER)]
    for path in found:
        if not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which does not exist.")
    return sorted(found)


def subfolders(folder: Path) -> list[Path]:
    """The entries that are folders."""
    return [path for path in entries(folder) if path.is_dir()]


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below a folder, following links. `above` holds the enclosing folders, to detect cycles."""
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to {folder.resolve()}, which contains the link itself. Remove the link.")
    for path in entries(folder):
        yield from files_below(path, above | {folder.resolve()}) if path.is_dir() else [path]


def picture_files(folder: Path, is_expected: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    """List the image files below a folder in natural order, and warn of other files unless they are expected."""
    found = list(files_below(folder))
    pictures = in_natural_order(filter(is_picture, found))
    if not pictures:
        raise InputError(f"{folder} does not contain any {FORMAT_NAMES} images.")
    if others := [path for path in found if not (is_picture(path) or is_expected(path))]:
        count = f"{len(others):,} file{'s' * (len(others) > 1)}"
        warn_of_input(f"Skipped {count}, such as {others[0]}, because only {FORMAT_NAMES} images are read.")
    return pictures
