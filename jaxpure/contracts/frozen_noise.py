"""Detecting noise that a user's function draws outside JAX, which a compiled program would freeze as a constant.

The function is traced afresh several times. It draws such noise if a generator advances with every trace, or if the
traces differ. A generator that the function seeds for a fixed constant does neither.
"""

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxpure.contracts.generators import Generator, live_generators, same_state, states_restored

_MOST_TRACES = 12
_SECONDS = 0.1
"""Two traces can agree by chance, as after a coin flip, so a function is traced repeatedly for this many seconds."""

_trace_number = jax.make_user_context()
"""JAX's caches are keyed on its value, so a new value traces the bodies of `jit` and `scan` again."""
_trace_numbers = itertools.count()
_accepted: collections.deque[Any] = collections.deque(maxlen=4)
"""The latest functions that passed, with their arguments. A job checks each of its functions in several places."""


def has_user_code(function: Any, *, in_modules: bool = False) -> bool:
    """Whether a callable pytree runs more than jaxpure's own code. PyTorch modules count only with `in_modules`."""

    def search(node: Any, own_packages: tuple[str, ...]) -> bool:
        if (data := node.node_data()) is None:
            return False
        if in_modules and data[0].__module__.startswith("jaxpure.pytorch"):
            return True
        if issubclass(data[0], Callable) and data[0].__module__.partition(".")[0] not in own_packages:  # type: ignore[arg-type]
            return True
        return any(search(child, ("jaxpure", "flax")) for child in node.children())

    structure: Any = jax.tree.structure(function)
    return structure.node_data() is None or search(structure, ("jaxpure",))


def _contents(part: Any, seen: dict[Any, int]) -> Iterator[Any]:
    """The operations, wiring, numbers and arrays of a jaxpr. Functions differ in each trace, and are left out."""
    if hasattr(part, "eqns"):
        if part in seen:
            yield seen[part]
            return
        seen[part] = len(seen)
        yield from getattr(part, "consts", ())
        jaxpr = getattr(part, "jaxpr", part)
        variables = [*jaxpr.constvars, *jaxpr.invars, *(each for equation in jaxpr.eqns for each in equation.outvars)]
        places = {variable: place for place, variable in enumerate(variables)}
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from _contents(list(equation.params.values()), seen)
        for atom in [*(each for equation in jaxpr.eqns for each in equation.invars), *jaxpr.outvars]:
            yield atom.val if isinstance(atom, Literal) else places[atom]
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _contents(each, seen)
    elif isinstance(part, int | float | np.generic | np.ndarray):
        yield part


def _bytes_of(value: Any) -> bytes:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _same_value(first: Any, second: Any) -> bool:
    if first is second or (type(first) in (int, str) and type(second) is type(first)):
        return first is second or first == second
    return _bytes_of(first) == _bytes_of(second)


def _same_program(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_same_value, first, second))


def _fresh_trace(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    with _trace_number(next(_trace_numbers)):
        program = jax.make_jaxpr(lambda function, *given: function(*given))(function, *arguments)
    return list(_contents(program, {}))


def _cause(trace: Callable[[], list[Any]], generators: Sequence[Generator]) -> str | None:
    deadline = time.monotonic() + _SECONDS
    reference = trace()
    states = [generator.get_state() for generator in generators]
    for number in range(1, _MOST_TRACES):
        program = trace()
        for generator, state in zip(generators, states, strict=True):
            if not same_state(state, generator.get_state()):
                return f"draws random numbers from {generator.name}"
        if not _same_program(reference, program):
            if number > 1:
                return "computes something different each time it is traced, as if it used an unseeded random generator"
            reference, deadline = program, math.inf  # The first call may only have filled a cache.
        elif time.monotonic() > deadline:
            break
    return None


def cause_of_frozen_noise(function: Callable[..., Any], arguments: Sequence[jax.ShapeDtypeStruct]) -> str | None:
    """Describe the randomness of a callable pytree that compiling would freeze, or return None if there is none.

    The description is a phrase that follows the function's name in a message. The generators' states are restored
    afterwards. An error in tracing the function is raised.
    """
    call = (jax.tree.structure(function), tuple(arguments))
    if not has_user_code(function) or call in _accepted:
        return None
    with states_restored(generators := live_generators()):
        cause = _cause(lambda: _fresh_trace(function, arguments), generators)
    if cause is None:
        _accepted.append(call)
    return cause
