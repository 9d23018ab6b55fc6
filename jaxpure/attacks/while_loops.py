"""A reverse-mode derivative for `while` loops, which JAX lacks because their number of iterations is not known.

The backward pass counts the iterations, and then recomputes the states from two levels of checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jaxtyping import Array

_CHECKPOINTS, _LEVELS = 32, 2
"""Up to 32² iterations cost a few more forward passes. Beyond that, the cost grows with the square of their number."""

State = list[Array]
"""All operands of a loop: the constants of its condition and of its body, and then its carry."""


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _floats(values: Sequence[Any], like: State) -> list[Array]:
    return [value for value, model in zip(values, like, strict=True) if _is_float(model)]


def _on_floats(function: Callable[[State], State], state: State) -> Callable[[list[Array]], list[Array]]:
    """Restrict the function to the floats of a state and of its result. `state` gives the other values."""

    def restricted(floats: list[Array]) -> list[Array]:
        remaining = iter(floats)
        return _floats(function([next(remaining) if _is_float(value) else value for value in state]), state)

    return restricted


class _Loop:
    """The equation of a `while` loop, as functions of its state."""

    def __init__(self, equation: JaxprEqn) -> None:
        self._equation = equation
        self._body_start = equation.params["cond_nconsts"]
        self.carry_start = self._body_start + equation.params["body_nconsts"]

    def run(self, state: State) -> State:
        """Run the loop, and return its last state."""
        return [*state[: self.carry_start], *self._equation.primitive.bind(*state, **self._equation.params)]

    def _continues(self, state: State) -> Array:
        """Evaluate the loop's condition. Under `vmap` it has one flag per entry along the carry's leading axes."""
        condition = jaxpr_as_fun(self._equation.params["cond_jaxpr"])
        return condition(*state[: self._body_start], *state[self.carry_start :])[0]

    def _step(self, state: State) -> State:
        carry = jaxpr_as_fun(self._equation.params["body_jaxpr"])(*state[self._body_start :])
        if (continues := self._continues(state)).ndim:
            pairs = zip(carry, state[self.carry_start :], strict=True)
            carry = [jnp.where(jnp.expand_dims(continues, range(continues.ndim, a.ndim)), a, b) for a, b in pairs]
        return [*state[: self.carry_start], *carry]

    def _iterations(self, state: State) -> Array:
        def step(counted: tuple[Array, State]) -> tuple[Array, State]:
            return counted[0] + 1, self._step(counted[1])

        return jax.lax.while_loop(lambda counted: self._continues(counted[1]).any(), step, (jnp.int32(0), state))[0]

    def _advance(self, state: State, count: Array) -> State:
        constants = state[: self.carry_start]

        def step(_: Array, carry: State) -> State:
            return self._step([*constants, *carry])[self.carry_start :]

        return [*constants, *jax.lax.fori_loop(0, count, step, state[self.carry_start :])]

    def _pull_back(self, state: State, count: Array, cotangents: list[Array], levels: int) -> list[Array]:
        """The cotangents of a state, from those of the state `count` iterations later."""
        if levels == 0:

            def undo(done: Array, cotangents: list[Array]) -> list[Array]:
                before = self._advance(state, count - 1 - done)
                return jax.vjp(_on_floats(self._step, before), _floats(before, before))[1](cotangents)[0]

            return jax.lax.fori_loop(0, count, undo, cotangents)
        constants = state[: self.carry_start]
        stride = -(-count // _CHECKPOINTS)
        lengths = jnp.clip(count - stride * jnp.arange(_CHECKPOINTS, dtype=count.dtype), 0, stride)

        def forward(carry: State, length: Array) -> tuple[State, State]:
            return self._advance([*constants, *carry], length)[self.carry_start :], carry

        def backward(cotangents: list[Array], segment: tuple[State, Array]) -> tuple[list[Array], None]:
            return self._pull_back([*constants, *segment[0]], segment[1], cotangents, levels - 1), None

        _, checkpoints = jax.lax.scan(forward, state[self.carry_start :], lengths)
        return jax.lax.scan(backward, cotangents, (checkpoints, lengths), reverse=True)[0]

    def pull_back(self, state: State, cotangents: list[Array]) -> list[Array]:
        """The cotangents of the first state's floats, from those of the last state's."""
        return self._pull_back(state, self._iterations(state), cotangents, _LEVELS)


def differentiable_while(equation: JaxprEqn) -> Callable[..., State]:
    """Return the function of a `while` equation's operands, with a first derivative in reverse mode alone."""
    loop = _Loop(equation)
    run = jax.custom_vjp(loop.run)

    def backward(state: State, cotangents: State) -> tuple[list[Array | None]]:
        found = iter(loop.pull_back(state, _floats(cotangents, state)))
        return ([next(found) if _is_float(value) else None for value in state],)

    run.defvjp(lambda state: (loop.run(state), state), backward)
    return lambda *operands: run(list(operands))[loop.carry_start :]
