"""The names under which data sets publish their splits."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "t10k", "val", "valid", "validation")}
"""The names that data sets use for each split, in order of preference."""


def words_in(name: str) -> list[str]:
    """The words and numbers of a file name or a heading, in lower case."""
    return re.findall(r"[^\W_]+", name.casefold())


def split_called(name: str) -> str | None:
    """The split that a folder of this name holds, if any."""
    return next((split for split, names in SPLIT_NAMES.items() if name.casefold() in names), None)


def files_of_split(names: Iterable[str], split: str) -> list[list[str]]:
    """Find the files whose paths contain a name of the split, as one list for each name in order of preference.

    If no file names any split, all files form one list.
    """
    words = {name: words_in(name) for name in names}
    if not any(split_called(word) for own in words.values() for word in own):
        return [list(words)]
    groups = ([name for name, own in words.items() if wanted in own] for wanted in SPLIT_NAMES[split])
    return [group for group in groups if group]
