"""Checking, without running it, that a user's score, classifier or purifier returns what it must.

The checks also refuse noise that does not come from the keys.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.contracts.frozen_noise import cause_of_frozen_noise
from jaxpure.errors import InputError, RunError, cause_of
from jaxpure.protocols import Role, parts_in_torch

Shape = tuple[int, ...]

_CALLS = {"score": "score(x, s)", "classifier": "logits(x)", "purifier": "purify(keys, x)"}
_NOISE_ADVICE = {
    "score": "A score does not receive keys. Move the noise into a purifier, and draw it from `keys` with jax.random.",
    "classifier": "Write the classifier as logits(keys, x), and draw each image's noise from `keys` with jax.random.",
    "purifier": "purify(keys, x) gets one JAX key for each image, so draw the noise from `keys` with jax.random.",
}
_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def described(output: Any) -> str:
    """Describe a function's return value, for a message."""
    if hasattr(output, "shape") and hasattr(output, "dtype"):
        return f"{output.dtype} of shape {tuple(output.shape)}"
    name = type(output).__name__
    return "None" if output is None else f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def takes_keys(logits: Callable[..., Any]) -> bool:
    """Whether a classifier has two required parameters, and so is random: `logits(keys, x)`."""
    try:
        parameters = inspect.signature(logits).parameters.values()
        by_position = (each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
        if sum(each.default is each.empty for each in by_position) == 2:
            logits(None)  # A decorator may show the parameters of the function that it wraps, and supply one itself.
    except Exception as error:  # The function is the user's, and may raise anything.
        return isinstance(error, TypeError) and "required positional argument" in str(error)
    return False


def needs_keys(name: str, cause: str) -> InputError:
    """Build the error for a random classifier where a deterministic one is needed."""
    return InputError(
        f"{name} is treated as random, because {cause}. A random classifier must be called as "
        "logits(keys, x), and only evaluate and to_torch accept one."
    )


def _batches(shape: Shape) -> list[Shape]:
    """A batch of five detects a function that returns one row for all. A batch of one detects one that squeezes."""
    return [(5, *shape), (1, *shape)]


def _check(name: str, call: str, function: Callable[..., Any], arguments: tuple[Any, ...], wanted: Shape) -> Shape:
    """The shape of `function(*arguments)`, which must be `wanted`. In `wanted`, -1 means any number of classes."""

    def traced(function: Callable[..., Any], *arguments: Any) -> Any:
        output = function(*arguments)
        shape = tuple(getattr(output, "shape", ()))
        fits = len(shape) == len(wanted) and all(size in (got, -1) for size, got in zip(wanted, shape, strict=True))
        if not (fits and (-1 in wanted or jnp.issubdtype(output.dtype, jnp.floating))):
            raise InputError(
                f"{name} returns {described(output)} for a test batch of {wanted[0]} image{'s' * (wanted[0] > 1)}, "
                f"but {call} must return one array of floats, of shape {str(wanted).replace('-1', 'classes')}."
            )
        return output

    try:
        return jax.eval_shape(traced, function, *arguments).shape
    except InputError:
        raise
    except Exception as error:  # The function is the user's, and may raise anything.
        advice = "\nUse jax.numpy instead of NumPy, and jnp.where instead of a Python if on array values."
        advice = advice if isinstance(error, _NEEDS_VALUES) else ""
        raise InputError(f"{name} cannot be traced by JAX as {call}. {cause_of(error)}{advice}") from error


def _floats(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _arguments(role: Role, batch: Shape) -> tuple[jax.ShapeDtypeStruct, ...]:
    if role == "purifier":
        return jax.ShapeDtypeStruct(batch[:1], jax.random.key(0).dtype), _floats(batch)
    return (_floats(batch), _floats(())) if role == "score" else (_floats(batch),)


def _output_shape(name: str, function: Callable[..., Any], role: Role, batch: Shape) -> Shape:
    if role == "classifier" and takes_keys(function):
        raise needs_keys(name, "it has two required parameters")
    wanted = (batch[0], -1) if role == "classifier" else batch
    shape = _check(name, getattr(function, "called_as", _CALLS[role]), function, _arguments(role, batch), wanted)
    if role == "classifier" and shape[1] < 2:
        raise InputError(
            f"{name} returns one value per image, but a classifier must return a logit for each of two or more classes."
        )
    return shape


def check_outputs(name: str, function: Callable[..., Any], role: Role, shape: Shape) -> Shape:
    """Refuse a callable pytree whose output has the wrong shape or type. Return the shape of one image's output."""
    of_several, of_one = (_output_shape(name, function, role, batch)[1:] for batch in _batches(shape))
    if of_several != of_one:
        raise InputError(
            f"{name} returns {of_several[0]} logits per image for a batch of five images, but {of_one[0]} for a batch "
            "of one. The number of logits must not depend on the batch size."
        )
    return of_one


def check_function(name: str, function: Callable[..., Any], role: Role, shape: Shape, batch: int = 0) -> Shape:
    """Run `check_outputs`, or check one `batch` size alone, and also refuse noise that compiling would freeze."""
    traced = (batch, *shape) if batch else _batches(shape)[0]
    output = _output_shape(name, function, role, traced)[1:] if batch else check_outputs(name, function, role, shape)
    if cause := cause_of_frozen_noise(function, _arguments(role, traced)):
        advice = _NOISE_ADVICE[role]
        raise InputError(
            f"{name} {cause}. JAX runs that code only once, while it compiles, so every call would reuse the same "
            f"noise sample and the {role} would be evaluated as if it were deterministic. {advice}"
        )
    return output


def require_finite(values: Any, names: Iterable[Any], message: Callable[[Any], str]) -> None:
    """Stop the run at the first image whose values are not finite, with the `message` for that image's name."""
    values = np.asarray(values)
    for name in itertools.compress(names, ~np.isfinite(values).reshape(len(values), -1).all(1)):
        raise RunError(message(name))


def require_forward_mode(score: Any, work: str) -> None:
    """Refuse a score that runs in PyTorch. `work` names the computation that needs forward-mode derivatives."""
    for part in parts_in_torch(score):
        raise InputError(
            f"{work} needs forward-mode derivatives of the score, which are not available while {part.torch_name} "
            "runs in PyTorch through a callback. Load the model without --in-torch."
        )
