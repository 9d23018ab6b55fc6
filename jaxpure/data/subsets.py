"""The images that published evaluations use: successive random subsets, or every k-th image.

Each selection is an ordering of the whole source, so a larger count extends a smaller one.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jaxpure.data.dataset import Dataset

Rows = Int[np.ndarray, " n"]

_MOST_SUBSETS = 256
"""Each subset costs a permutation of the whole source."""


def _as_torchvision_lists(source: Dataset) -> Rows:
    return np.arange(len(source)) if source.by_class is None else source.by_class


def _subsets(total: int, first_seed: int, size: int, count: int) -> list[Rows]:
    """`RandomState(seed).choice(total, size, replace=False)` for each seed, or all rows if there are fewer."""
    seeds = range(first_seed, first_seed + count)
    return [np.random.RandomState(seed).choice(total, min(size, total), replace=False).copy() for seed in seeds]


def union_size(total: int, first_seed: int, size: int, count: int) -> int:
    """The number of distinct images in the first `count` subsets of a source with `total` images."""
    return len(np.unique(np.concatenate(_subsets(total, first_seed, size, count))))


def subsets_in_turn(source: Dataset, first_seed: int, size: int) -> Rows:
    """Order the rows by the random subsets of `first_seed`, the next seed and so on, without repeating a row.

    After `_MOST_SUBSETS` subsets, the remaining rows follow in the first seed's order.
    """
    total = len(source)
    drawn = np.concatenate([*_subsets(total, first_seed, size, _MOST_SUBSETS), *_subsets(total, first_seed, total, 1)])
    first_places = np.unique(drawn, return_index=True)[1]
    return _as_torchvision_lists(source)[drawn[np.sort(first_places)]]


def passes(source: Dataset, skip: int) -> list[Rows]:
    """The rows at torchvision's indices 0, `skip`, 2 `skip` and so on, then those from index 1, from 2, and so on.

    Each pass keeps the source's order, in which a folder's classes are interleaved, so that a partial pass covers
    several classes.
    """
    listed = _as_torchvision_lists(source)
    return [np.sort(listed[start::skip]) for start in range(min(skip, len(source)))]


def select_in_order(source: Dataset, order: Rows, count: int, offset: int, classes: Sequence[int] | None) -> Dataset:
    """Select images as `Dataset.select` does, with the source's rows in the given order."""
    return dataclasses.replace(source, by_class=order).select(count, offset, None, classes, by_class=True)
