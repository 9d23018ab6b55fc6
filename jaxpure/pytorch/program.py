"""An exported module as a list of operator calls, and running that list in JAX."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.protocols import Images
from jaxpure.pytorch.calls import Call, Named
from jaxpure.pytorch.fusing.operators import FUSED_OPERATORS
from jaxpure.pytorch.fusing.rewriting import fused
from jaxpure.pytorch.operators.elementwise import EXACT_ROWS
from jaxpure.pytorch.operators.exact import ARITHMETIC, STEPS, sealed
from jaxpure.pytorch.operators.table import LAYERS, OPERATORS, RANDOM
from jaxpure.pytorch.values import ChannelsLast, Convolving, Stored, Value, Weight, channels_last, plain, shape_of

Draw = Callable[[int, Callable[[Array], Array]], Array]
"""`draw(index, sample)` returns the program's noise sample of that index, for which it may call `sample(key)`."""


class Untranslatable(Exception):
    """The reasons why a module cannot be translated. Each argument ends a sentence that starts with the module."""


def _converted(x: Array, dtype: np.dtype) -> Array:
    """A float beyond the range of a narrow integer wraps around in PyTorch, where XLA would clip it."""
    wraps = jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4
    x = x.real if jnp.issubdtype(dtype, jnp.floating) else x
    return (x.astype(jnp.int32) if wraps else x).astype(dtype)


def _cast(value: Value, dtype: np.dtype) -> Value:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, ChannelsLast):
        return value if value.outline.dtype == dtype else Stored(_converted(value.array, dtype))
    return value if isinstance(value, Weight) and dtype == np.float32 else _converted(jnp.asarray(plain(value)), dtype)


def _evaluate(call: Call, is_exact: bool, draw: Callable[..., Array]) -> list[Value]:
    operator, arguments, options, results = call
    function = (EXACT_ROWS if is_exact else FUSED_OPERATORS).get(operator) or OPERATORS[operator]
    if operator in RANDOM:
        if results[0].dtype.kind == "c":
            raise NotImplementedError(
                "it draws complex noise. Draw two real noise tensors instead, and join them with torch.complex."
            )
        found: Any = draw(lambda key: function(key, results[0].shape, *arguments))
    else:
        found = function(*arguments, **options)
    found = found if isinstance(found, list | tuple) else [found]
    values = [_cast(found[place], result.dtype) for place, result in results.items()]
    if [shape_of(value) for value in values] != [result.shape for result in results.values()]:
        raise ValueError("the translated result would have a different shape from PyTorch's.")
    return list(map(sealed, values)) if is_exact else values


def _lacking(functions: set[str], other_forms: dict[str, str]) -> Untranslatable:
    reasons = [f"calls {', '.join(sorted(functions))}, which jaxpure cannot translate."] if functions else []
    reasons += [f"calls {name} in a form that jaxpure cannot translate: {why}" for name, why in other_forms.items()]
    return Untranslatable(*reasons)


@dataclasses.dataclass(frozen=True)
class Program:
    """A module at one shape of input. `weights` gives, for each name in the calls, the module's own name for it."""

    inputs: list[str]
    weights: dict[str, str]
    constants: dict[str, np.ndarray]
    calls: list[Call]
    output: str

    @property
    def random_calls(self) -> int:
        """The number of the program's calls of random operators."""
        return sum(call.operator in RANDOM for call in self.calls)

    @functools.cached_property
    def _exact_arithmetic(self) -> set[str]:
        """The results of arithmetic that can equal PyTorch's bit for bit, since no layer's rounding is in them."""
        inexact: set[str] = set()
        found: set[str] = set()
        for call in self.calls:
            kind = call.operator.split(".")[0]
            floats = {result.name for result in call.results.values() if jnp.issubdtype(result.dtype, jnp.floating)}
            if call.operator in LAYERS or (call.operands & inexact and kind not in STEPS):
                inexact |= floats
            elif kind in ARITHMETIC:
                found |= floats
        return found

    def __call__(self, weights: Mapping[str, Value], draw: Draw, x: Images, *times: Array) -> Array:
        """The module's output for NHWC images. If that is images, they are NHWC too."""
        values: dict[str, Value] = {name: jnp.asarray(constant) for name, constant in self.constants.items()}
        values |= {name: weights[own] for name, own in self.weights.items()}
        values |= zip(self.inputs, [sealed(Stored(x)), *times], strict=True)
        calls, indices = self.calls, itertools.count()
        if any(isinstance(weight, Weight) and weight.takes_the_cpu_kernel for weight in weights.values()):
            calls = fused(calls, {name: shape_of(value) for name, value in values.items()}, self.output)
        missing: set[str] = set()
        other_forms: dict[str, str] = {}
        for operator, *given, results in calls:
            arguments, options = jax.tree.map(lambda a: values[a.name] if isinstance(a, Named) else a, given)
            is_exact = any(result.name in self._exact_arithmetic for result in results.values())
            call, outputs = Call(operator, arguments, options, results), None
            if operator in OPERATORS or operator in FUSED_OPERATORS:
                try:
                    outputs = _evaluate(call, is_exact, lambda sample: draw(next(indices), sample))
                except (TypeError, ValueError, IndexError, NotImplementedError) as error:
                    other_forms[operator.split(".")[0].strip("_")] = str(error).partition("\n")[0]
            else:
                missing.add(operator)
            if outputs is None:  # Zeros replace the result, so that the error can also name later problems.
                outputs = [_cast(np.zeros(result.shape), result.dtype) for result in results.values()]
            for result, value in zip(results.values(), outputs, strict=True):
                # Each reader would otherwise add its own operation to the convolution, and compute it again.
                values[result.name] = value.stored if result.shared and isinstance(value, Convolving) else value
        if missing or other_forms:
            raise _lacking(missing, other_forms)
        output = values[self.output]
        return channels_last(output) if len(shape_of(output)) == 4 else plain(output)
