"""What a purifier spends, and the cost model of Yeh, Yu and Lu 2024."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx


class Use(NamedTuple):
    """The calls of one network per purified image. `chain` is the length of a score network's chains, else 0."""

    calls: int
    parameters: int
    chain: int = 0


def parameters(network: Any) -> int:
    """The trained values of our networks within a callable, and all of its other array values."""
    parts = jax.tree.leaves(network, is_leaf=lambda node: isinstance(node, nnx.Module))
    weights = [nnx.state(part, nnx.Param) if isinstance(part, nnx.Module) else part for part in parts]
    return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(weights))


def network_calls(purify: Any, *, score_only: bool = False) -> float:
    """Network calls per purification; unknown for a user's own purifier."""
    if not hasattr(purify, "uses"):
        return 0 if score_only else math.nan
    return sum(use.calls for use in purify.uses if use.chain or not score_only)


def modelled_ratio(uses: Sequence[Use], classifier: int, eot: int) -> float:
    """The cost of one adaptive gradient over that of the defence, with parameter counts standing for time.

    The adjoint method adds a factor log₂ T to a chain of T steps. Without a chain, the model leaves the
    classifier out of the defence. NaN if the purifier's networks are unknown.
    """
    defence = sum(use.calls * use.parameters for use in uses)
    attack = sum(use.calls * use.parameters * math.log2(max(use.chain, 2)) for use in uses) + classifier
    return eot * attack / (defence + classifier * any(use.chain for use in uses)) if defence else math.nan
