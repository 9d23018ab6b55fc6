"""The straight-through gradient: a defence's own program, differentiated with its step functions as the identity.

The function is traced to a jaxpr. Each equation that hides the gradient of a value computed from the images is given
the derivative of a surrogate. All other equations stay as they are, so loops stay loops, checkpoints stay checkpoints,
and a `custom_jvp` or `custom_vjp` keeps its own rule.
"""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun
from jaxtyping import Array

from jaxpure.attacks.hiding_operations import Surrogate, surrogates_in
from jaxpure.attacks.while_loops import differentiable_while
from jaxpure.protocols import as_pytree
from jaxpure.pytorch.guards import guard_p

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "shard_map": "jaxpr", "closed_call": "call_jaxpr"}
"""The primitives that call a program on their operands, and the parameter that holds the program."""
_CALLBACKS = {"pure_callback", "io_callback", "ffi_call"}


class _Paths(enum.Flag):
    """The kinds of path, through floats alone, that lead from the images to a value."""

    NONE = 0
    EXACT = enum.auto()
    HIDDEN = enum.auto()
    """A path through an operation that hides the gradient."""


def _union(paths: Sequence[_Paths]) -> _Paths:
    return functools.reduce(operator.or_, paths, _Paths.NONE)


def _as_call_of(function: Callable[..., Any], equation: JaxprEqn) -> JaxprEqn:
    """Return an equation that computes the same variables from the same operands, by calling the function."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _evaluator(equation: JaxprEqn) -> Callable[..., Any]:
    return lambda *operands: equation.primitive.bind(*operands, **equation.params)


def _with_derivative_of(surrogate: Surrogate, equation: JaxprEqn) -> JaxprEqn:
    @jax.custom_jvp
    def step(*operands: Array) -> Array:
        return jax.tree.leaves(_evaluator(equation)(*operands))[0]

    @step.defjvp
    def _(operands: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        value = step(*operands)
        return value, jnp.broadcast_to(jax.jvp(surrogate, operands, tangents)[1], value.shape)

    return _as_call_of(step, equation)


class _Rewriter:
    """Rewrites programs, given the paths that reach their inputs. A program that several calls share is done once."""

    def __init__(self) -> None:
        self._done: dict[tuple[Any, tuple[_Paths, ...]], tuple[Any, list[_Paths]]] = {}

    def program(self, program: Any, inputs: Sequence[_Paths]) -> tuple[Any, list[_Paths]]:
        """Return the rewritten jaxpr, which is closed if the given one is, and the paths that reach its outputs."""
        key = (program, tuple(inputs))
        if key not in self._done:
            self._done[key] = (
                self._rewrite(program, inputs) if any(inputs) else (program, [_Paths.NONE] * len(program.outvars))
            )
        return self._done[key]

    def _rewrite(self, program: Any, inputs: Sequence[_Paths]) -> tuple[Any, list[_Paths]]:
        jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
        reached = dict(zip(jaxpr.invars, inputs, strict=True))
        surrogates = surrogates_in(jaxpr)

        def paths_to(atoms: Sequence[Any]) -> list[_Paths]:
            return [reached.get(atom, _Paths.NONE) if isinstance(atom, Var) else _Paths.NONE for atom in atoms]

        equations = []
        for equation in jaxpr.eqns:
            if any(operands := paths_to(equation.invars)):
                equation, results = self._equation(equation, operands, surrogates.get(equation))
                for result, paths in zip(equation.outvars, results, strict=True):
                    if jnp.issubdtype(getattr(result.aval, "dtype", bool), jnp.inexact):
                        reached[result] = paths
            equations.append(equation)
        if any(map(operator.is_not, equations, jaxpr.eqns)):
            rewritten = jaxpr.replace(eqns=equations)
            program = rewritten if jaxpr is program else ClosedJaxpr(rewritten, program.consts)
        return program, paths_to(jaxpr.outvars)

    def _equation(
        self, equation: JaxprEqn, operands: list[_Paths], surrogate: Surrogate | None
    ) -> tuple[JaxprEqn, list[_Paths]]:
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        if surrogate:
            return _with_derivative_of(surrogate, equation), [_Paths.HIDDEN]
        if equation.primitive is guard_p:
            paths = _Paths.HIDDEN if params["guard"].hides_gradient() else operands[0]
            return _with_param(equation, "straight_through", True), [paths, _Paths.NONE]
        if name in _CALLBACKS and _Paths.EXACT not in _union(operands):
            # JAX cannot differentiate a callback, and the exact gradient never reached this one.
            detached = _as_call_of(lambda *given: _evaluator(equation)(*jax.lax.stop_gradient(given)), equation)
            return detached, [_Paths.NONE] * count
        if name in _CALLS:
            program, results = self.program(params[_CALLS[name]], operands)
            return _with_param(equation, _CALLS[name], program), results
        if name == "cond":
            branches, each = zip(*(self.program(branch, operands[1:]) for branch in params["branches"]), strict=True)
            return _with_param(equation, "branches", branches), [_union(paths) for paths in zip(*each, strict=True)]
        if name == "scan":
            body, results = self._loop(params["jaxpr"], operands, *_constants_and_carry(params))
            return _with_param(equation, "jaxpr", body), results
        if name == "while":
            body, results = self._loop(
                params["body_jaxpr"], operands[params["cond_nconsts"] :], params["body_nconsts"], count
            )
            return _as_call_of(differentiable_while(_with_param(equation, "body_jaxpr", body)), equation), results
        return equation, [_union(operands)] * count

    def _loop(self, body: Any, inputs: list[_Paths], constants: int, carried: int) -> tuple[Any, list[_Paths]]:
        """Rewrite a loop's body for the paths that reach its carry after any number of iterations."""
        while True:
            rewritten, outputs = self.program(body, inputs)
            before = inputs[constants : constants + carried]
            after = list(map(operator.or_, before, outputs))
            if after == before:
                return rewritten, [*after, *outputs[carried:]]
            inputs = [*inputs[:constants], *after, *inputs[constants + carried :]]


def _constants_and_carry(scan: dict[str, Any]) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried. Newer JAX keeps them as groups."""
    if "num_consts" in scan:
        return scan["num_consts"], scan["num_carry"]
    constants, carry, _ = scan["ft_in"].unpack()
    return len(constants), len(carry)


def _with_param(equation: JaxprEqn, name: str, value: Any) -> JaxprEqn:
    return equation if equation.params[name] == value else equation.replace(params={**equation.params, name: value})


def _rewritten(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[ClosedJaxpr, Any, list[_Paths]]:
    """The function's straight-through program, the structure of its result, and the paths that reach that result."""
    program, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    inputs = [_Paths.NONE] * (len(program.in_avals) - 1) + [_Paths.EXACT]
    program, outputs = _Rewriter().program(program, inputs)
    return program, jax.tree.structure(result), outputs


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    program, structure, _ = _rewritten(function, arguments)
    return structure.unflatten(jaxpr_as_fun(program)(*jax.tree.leaves(arguments)))


def straight_through(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return `purify(keys, x)` or `logits(x)` with the same values, and the straight-through derivative in x.

    That derivative treats round, floor, ceil, trunc, sign and `stop_gradient` as the identity, and `a // b` as `a / b`
    (Bengio et al. 2013). The result is a pytree, whose leaves are those of the function. A `while` loop is
    differentiated in reverse mode alone.

    >>> import jax, jax.numpy as jnp
    >>> print(jax.grad(straight_through(lambda x: jnp.round(4 * x) ** 2))(0.7))
    24.0
    """
    return jax.tree_util.Partial(_call, as_pytree(function))


def hides_gradient(function: Callable[..., Array], *arguments: Any) -> bool:
    """Whether the straight-through derivative in the last argument can differ from the exact derivative.

    The arguments may be `jax.ShapeDtypeStruct`s, since the function is only traced. A module that stays in PyTorch is
    run on a few images, once for each image size.

    >>> import jax.numpy as jnp
    >>> hides_gradient(jnp.floor, jnp.ones(3)), hides_gradient(jax.nn.softmax, jnp.ones(3))
    (True, False)
    """
    return _Paths.HIDDEN in _union(_rewritten(function, arguments)[2])
