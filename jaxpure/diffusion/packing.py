"""Packing a tree into a table with a row per scan step and a column per lane, and its states into reusable slots."""

import collections
import dataclasses
import heapq
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpure.diffusion.noise import Stream
from jaxpure.diffusion.step import Step, stack
from jaxpure.diffusion.tree import Move, Root, Tree

MAX_PADDING = 0.25
SPARE = 0
"""The slot that idle lanes write to and that nothing reads."""


class Table(NamedTuple):
    """Each row and lane holds a move between slots, and the slot of the image that its chain began from.

    Each row and probe holds two slots whose distance is measured after the row's moves.
    """

    source: Any
    target: Any
    anchor: Any
    stream: Any
    perturbation: Any
    step: Step
    probes: Any


@dataclasses.dataclass(frozen=True)
class Packing:
    """A tree that is ready to be scanned, `segment` rows at a time."""

    table: Table
    slots: int
    segment: int
    roots: dict[Root, int]
    anchors: dict[str, int]
    kept: dict[int, int]
    gaps: np.ndarray
    """Where each gap is measured, as an index into the flattened rows × probes."""

    @property
    def lanes(self) -> int:
        """The number of steps that run side by side."""
        return self.table.source.shape[1]

    @property
    def evaluations(self) -> int:
        """The network evaluations per image, padding included."""
        return self.table.source.size


def _schedule(tree: Tree, lanes: int) -> list[list[int]]:
    """Hu's rule: of the steps whose parent is done, run those with the longest remaining path.

    Ties go to the older state, which keeps the chains of a pair in step, so that few states wait to be measured.
    """
    children = collections.defaultdict(list)
    height = [0] * len(tree.nodes)
    for number, node in reversed(list(enumerate(tree.nodes))):
        if isinstance(node, Move):
            children[node.parent].append(number)
            height[node.parent] = max(height[node.parent], height[number] + 1)
    ready: list[tuple[int, int]] = []
    rows: list[list[int]] = []
    done = [number for number, node in enumerate(tree.nodes) if isinstance(node, Root)]
    while True:
        for child in itertools.chain.from_iterable(children[number] for number in done):
            heapq.heappush(ready, (-height[child], child))
        if not ready:
            return rows
        done = [heapq.heappop(ready)[1] for _ in range(min(lanes, len(ready)))]
        rows.append(done)


def _segment(rows: int) -> int:
    """The number of rows that one call scans. Long tables all use one length, so that they share a compiled program."""
    return 4 if rows >= 40 else 1


def _widest_schedule(tree: Tree, most_lanes: int) -> list[list[int]]:
    """The schedule with the most lanes whose padding stays within `MAX_PADDING`; one lane always does."""
    lanes = min(most_lanes, tree.steps)
    while True:
        rows = _schedule(tree, lanes)
        rows += [[]] * (-len(rows) % _segment(len(rows)))
        width = max(map(len, rows))
        if len(rows) * width <= (1 + MAX_PADDING) * tree.steps:
            return rows
        lanes = min(width - 1, int((1 + MAX_PADDING) * tree.steps / len(rows) * 1.5))


def _round_up(count: int, least: int) -> int:
    """Round a count up to a power of two, so that trees of similar size share a compiled program."""
    return max(least, 1 << (count - 1).bit_length())


def pack(tree: Tree, most_lanes: int) -> Packing:
    """Pack into at most `most_lanes` lanes, spending at most `MAX_PADDING` more evaluations than steps."""
    rows = _widest_schedule(tree, most_lanes)
    moves = {number: node for number, node in enumerate(tree.nodes) if isinstance(node, Move)}
    roots = {node: number for number, node in enumerate(tree.nodes) if isinstance(node, Root)}
    born = dict.fromkeys(roots.values(), 0) | {number: row for row, numbers in enumerate(rows) for number in numbers}

    last_read = dict(born)
    for number, move in moves.items():
        last_read[move.parent] = max(last_read[move.parent], born[number])
    measured: list[list[tuple[int, int]]] = [[] for _ in rows]
    places = []
    for pair in tree.gaps:
        row = max(born[number] for number in pair)
        places.append((row, len(measured[row])))
        measured[row].append(pair)
        last_read.update({number: max(last_read[number], row) for number in pair})
    expiring = collections.defaultdict(list)
    for number in last_read.keys() - tree.kept:
        expiring[last_read[number]].append(number)

    fresh = itertools.count(SPARE + 1)
    slot = {number: next(fresh) for number in roots.values()}
    anchors = {source: next(fresh) for source in dict.fromkeys(root.source for root in roots)}
    anchor = {number: anchors[root.source] for root, number in roots.items()}
    for number, move in moves.items():
        anchor[number] = anchor[move.parent]
    free: list[int] = []
    for row, numbers in enumerate(rows):
        slot.update({number: free.pop() if free else next(fresh) for number in numbers})
        free += [slot[number] for number in expiring[row]]

    lanes, probe_count = max(map(len, rows)), _round_up(max(map(len, measured)), 8)
    probes = np.full((len(rows), probe_count, 2), SPARE, np.int32)
    for (row, index), pair in zip(places, tree.gaps, strict=True):
        probes[row, index] = [slot[number] for number in pair]
    idle = (SPARE, SPARE, SPARE, Stream.REVERSE, 0.0, next(iter(moves.values())).step._replace(damping=0.0))
    cells = []
    for numbers in rows:
        for number in numbers:
            move = moves[number]
            cells.append(
                (slot[move.parent], slot[number], anchor[number], move.stream, move.perturbation or 0.0, move.step)
            )
        cells += [idle] * (lanes - len(numbers))
    *columns, steps = zip(*cells, strict=True)
    by_lane = jax.tree.map(lambda column: column.reshape(-1, lanes), (*map(np.array, columns), stack(steps)))
    return Packing(
        table=Table._make([*by_lane, probes]),
        slots=_round_up(next(fresh), 64),
        segment=_segment(len(rows)),
        roots={root: slot[number] for root, number in roots.items()},
        anchors=anchors,
        kept={number: slot[number] for number in sorted(tree.kept)},
        gaps=np.array([row * probe_count + index for row, index in places], int),
    )
