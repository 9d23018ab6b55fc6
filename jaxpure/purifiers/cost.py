"""The network calls that a purifier makes, and the cost model of Yeh, Yu and Lu 2024."""

import math
from typing import Any

import jax
from flax import nnx

from jaxpure.protocols import DeclaresCost, NetworkCalls, Purify, parts_in_torch


def parameters(network: Any) -> int:
    """Count the parameters of the built-in networks within a callable, plus the entries of all its other arrays."""
    parts = jax.tree.leaves(network, is_leaf=lambda node: isinstance(node, nnx.Module))
    weights = [nnx.state(part, nnx.Param) if isinstance(part, nnx.Module) else part for part in parts]
    in_torch = sum(part.torch_parameters for part in parts_in_torch(network))
    return in_torch + sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(weights))


def _passes(calls: NetworkCalls, gradient: bool) -> int:
    """Count a network's passes. A differentiated call takes two more: its recomputation and its backward pass."""
    return calls.times + (2 * round(calls.times * calls.differentiated) if gradient else 0)


def all_calls(purify: Purify, gradient: bool = False) -> float:
    """The passes through a purifier's networks per purification or per `gradient`; NaN if it does not declare them."""
    if not isinstance(purify, DeclaresCost):
        return math.nan
    return sum(_passes(calls, gradient) for calls in purify.network_calls)


def score_calls(purify: Purify, gradient: bool = False) -> int:
    """The passes through the score network per purification or per `gradient`; 0 if they are not declared."""
    if not isinstance(purify, DeclaresCost):
        return 0
    return sum(_passes(calls, gradient) for calls in purify.network_calls if calls.chain_steps)


def modelled_ratio(purify: Purify, classifier_parameters: int, eot: int) -> float:
    """The cost of one adaptive gradient over that of the defence, with parameter counts as a proxy for time.

    The adjoint method adds a factor log₂ T to a chain of T steps. Without a chain, the model leaves the
    classifier out of the defence. NaN if the purifier has no networks, or does not declare them.
    """
    if not isinstance(purify, DeclaresCost):
        return math.nan
    networks = purify.network_calls
    forward = sum(calls.times * calls.parameters for calls in networks)
    if not forward:
        return math.nan
    backward = sum(calls.times * calls.parameters * math.log2(max(calls.chain_steps, 2)) for calls in networks)
    has_chain = any(calls.chain_steps for calls in networks)
    defence = forward + classifier_parameters if has_chain else forward
    return eot * (backward + classifier_parameters) / defence
