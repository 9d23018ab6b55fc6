"""A tree of chains: every state that some experiment needs, each described once."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxpure.diffusion.noise import Stream
from jaxpure.diffusion.step import Step


class Root(NamedTuple):
    """The images named `source`, noised to `horizon`."""

    source: str
    horizon: int


class Move(NamedTuple):
    """The state `parent`, moved by `perturbation` along its level's random direction, and then stepped once."""

    parent: int
    step: Step
    stream: Stream
    perturbation: float | None


class Tree:
    """A tree of numbered states. Asking twice for a state gives one number, so common prefixes are run once."""

    def __init__(self) -> None:
        self.nodes: list[Root | Move] = []
        self.kept: set[int] = set()
        self.gaps: dict[tuple[int, int], int] = {}
        self._numbers: dict[Root | Move, int] = {}

    def _add(self, node: Root | Move) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def root(self, source: str, horizon: int) -> int:
        """Add a starting state, and return its number. Roots of one horizon share their forward noise."""
        return self._add(Root(source, horizon))

    def chain(self, start: int, steps: Sequence[Step], stream: Stream, perturbation: float | None = None) -> list[int]:
        """Add the states from `start` on. Any `perturbation` makes a new branch, so that one of 0 is a real control."""
        states = [start]
        for index, step in enumerate(steps):
            states.append(self._add(Move(states[-1], step, stream, perturbation if index == 0 else None)))
        return states

    def keep(self, state: int) -> int:
        """Request a state as an output of the tree, and return its number."""
        self.kept.add(state)
        return state

    def gap(self, first: int, second: int) -> int:
        """Request the L2 distance between two states, and return its row in the result."""
        return self.gaps.setdefault((first, second), len(self.gaps))

    @property
    def steps(self) -> int:
        """The network evaluations per image that the tree needs, without padding."""
        return sum(isinstance(node, Move) for node in self.nodes)
