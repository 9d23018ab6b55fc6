"""One operator call of an exported module, with its operands by name."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Named:
    """A reference to an input, a weight or an earlier result, among the arguments of a call."""

    name: str


@dataclasses.dataclass(frozen=True)
class Result:
    """A tensor that a call gives, with its shape and type in PyTorch. It is `shared` if several calls read it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    shared: bool


class Call(NamedTuple):
    """One operator call. `results` holds the outputs that something reads, by their position."""

    operator: str
    arguments: list[Any]
    options: dict[str, Any]
    results: dict[int, Result]

    @property
    def operands(self) -> set[str]:
        """The names of the tensors that the call reads."""
        return {leaf.name for leaf in jax.tree.leaves((self.arguments, self.options)) if isinstance(leaf, Named)}
