"""Recognising the equations of a jaxpr that hide a gradient, and what to differentiate in place of each."""

import collections
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jaxtyping import Array

Surrogate = Callable[..., Array]
"""A function of an equation's operands, whose derivative replaces that of the equation."""

_STEPS = {"round", "floor", "ceil", "sign"}
"""The primitives that are step functions. `jnp.trunc` is made of floor and ceil."""
_REMAINDERS = {"rem", "remainder", "fmod"}
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "pvary"}
_GUARDING_INFINITY = {"max", "select_n"}


def _name(equation: JaxprEqn) -> str:
    """The name of the equation's primitive or, for a call of a compiled function, of that function."""
    return equation.params["name"] if equation.primitive.name == "jit" else equation.primitive.name


class _Graph:
    """Which equation of a jaxpr computes each variable, and which equations read it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._sources = {result: equation for equation in jaxpr.eqns for result in equation.outvars}
        self._readers = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            for operand in equation.invars:
                if isinstance(operand, Var):
                    self._readers[operand].append(equation)

    def _source(self, atom: Any) -> JaxprEqn | None:
        return self._sources.get(atom) if isinstance(atom, Var) else None

    def _is_maximum(self, atom: Any) -> bool:
        if (source := self._source(atom)) is None:
            return False
        if source.primitive.name in _REARRANGING | _GUARDING_INFINITY:
            return any(map(self._is_maximum, source.invars))
        return source.primitive.name == "reduce_max"

    def _reaches(self, variable: Var, first: str, *then: str) -> bool:
        """Whether primitives of these names read the variable one after another, apart from rearrangements."""
        for reader in self._readers[variable]:
            if reader.primitive.name in _REARRANGING and self._reaches(reader.outvars[0], first, *then):
                return True
            if reader.primitive.name == first and (not then or self._reaches(reader.outvars[0], *then)):
                return True
        return False

    def stabilises_exponential(self, stop: JaxprEqn) -> bool:
        """Whether this is the `stop_gradient` of exp(x - max x) in softmax and logsumexp, where the maximum cancels."""
        return self._is_maximum(stop.invars[0]) and self._reaches(stop.outvars[0], "sub", "exp")

    def subtracts_own_remainder(self, difference: JaxprEqn) -> bool:
        """Whether this is x - x % step, which rounds x. Elsewhere a remainder keeps its true derivative."""
        source = self._source(difference.invars[1])
        return source is not None and _name(source) in _REMAINDERS and source.invars[:1] == difference.invars[:1]


def _is_floor_division(equation: JaxprEqn) -> bool:
    return _name(equation) == "floor_divide" and (len(equation.invars), len(equation.outvars)) == (2, 1)


def surrogates_in(jaxpr: Jaxpr) -> dict[JaxprEqn, Surrogate]:
    """The surrogate of each equation that hides a gradient. The programs that the jaxpr calls are not searched."""
    graph = _Graph(jaxpr)
    found: dict[JaxprEqn, Surrogate] = {}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _STEPS or (name == "stop_gradient" and not graph.stabilises_exponential(equation)):
            found[equation] = lambda x: x
        elif name == "sub" and graph.subtracts_own_remainder(equation):
            found[equation] = lambda x, remainder: x
        elif _is_floor_division(equation):
            found[equation] = jnp.divide
    return found
