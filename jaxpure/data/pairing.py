"""Matching image files to their names in a label table or in another folder."""

import collections
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from jaxpure.data.pictures import SUFFIXES
from jaxpure.data.splits import split_called
from jaxpure.errors import InputError


class _Name(NamedTuple):
    """A path's folders from the innermost, and its file name in four spellings from the strictest."""

    folders: tuple[str, ...]
    spellings: tuple[str, str, str, str]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()  # macOS stores accents decomposed.


def _without_suffixes(name: str) -> str:
    while name.lower().endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _parse(path: str) -> _Name:
    *folders, name = path.replace("\\", "/").split("/")
    stem = _without_suffixes(name)
    inner_first = tuple(_folded(folder) for folder in reversed(folders) if folder not in ("", "."))
    return _Name(inner_first, (name, _folded(name), stem, _folded(stem)))


def bare_name(path: str) -> str:
    """The file name without its folders and its image suffix, in lower case."""
    return _folded(_without_suffixes(path.replace("\\", "/").rpartition("/")[2]))


def _in_different_splits(first: _Name, second: _Name) -> bool:
    splits = {split_called(name.folders[0]) for name in (first, second) if name.folders}
    return len(splits - {None}) > 1


def _grouped(names: dict[int, _Name], depth: int, spelling: int) -> dict[tuple[str, ...], list[int]]:
    groups = collections.defaultdict(list)
    for index, name in names.items():
        if len(name.folders) >= depth:
            groups[(name.spellings[spelling], *name.folders[:depth])].append(index)
    return groups


def pair_by_name(pictures: Sequence[str], names: Sequence[str], source: object) -> list[list[int]]:
    """For each image file, find the indices of the `names` that match it best. The list is empty if no name matches.

    A name may differ from the file's path in its suffix, its letter case and its leading folders. Pairs that share the
    most folders are matched first, and among them those with the same spelling. A name that matches two files equally
    well is refused. `source` says where the names come from, for that error message.
    """
    free_pictures, free_names = (dict(enumerate(map(_parse, paths))) for paths in (pictures, names))
    endings = (
        {folders[:depth] for folders in {name.folders for name in side.values()} for depth in range(len(folders) + 1)}
        for side in (free_pictures, free_names)
    )
    deepest = max(map(len, set.intersection(*endings)), default=0)
    pairs: list[list[int]] = [[] for _ in pictures]
    for depth, spelling in itertools.product(range(deepest, -1, -1), range(4)):
        named = _grouped(free_names, depth, spelling)
        for key, (row, *rivals) in _grouped(free_pictures, depth, spelling).items():
            found = [at for at in named.get(key, ()) if not _in_different_splits(free_pictures[row], free_names[at])]
            if found and rivals:
                raise InputError(
                    f"The name {names[found[0]]} in {source} matches both {pictures[row]} and {pictures[rivals[0]]}. "
                    "Write each name with its subfolder and its suffix."
                )
            if found:
                pairs[row] = found
                del free_pictures[row]
                for at in found:
                    del free_names[at]
    return pairs
