"""Checking, without running it, that a user's score, classifier or purifier returns what it must."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpure.errors import InputError, cause_of
from jaxpure.protocols import parts_in_torch

Shape = tuple[int, ...]

_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def described(output: Any) -> str:
    """What a function returned, for a message."""
    if hasattr(output, "shape") and hasattr(output, "dtype"):
        return f"{output.dtype} of shape {tuple(output.shape)}"
    return "None" if output is None else f"a {type(output).__name__}"


def _batches(shape: Shape) -> list[Shape]:
    """Several images find a function that returns one row for all, and one image a function that squeezes."""
    return [(5, *shape), (1, *shape)]


def _check(name: str, call: str, function: Callable[..., Any], arguments: tuple[Any, ...], wanted: Shape) -> Shape:
    """The shape of `function(*arguments)`, which must be `wanted`. There, -1 stands for the classes."""

    def traced(function: Callable[..., Any], *arguments: Any) -> Any:
        output = function(*arguments)
        shape = tuple(getattr(output, "shape", ()))
        fits = len(shape) == len(wanted) and all(size in (got, -1) for size, got in zip(wanted, shape, strict=True))
        if not (fits and (-1 in wanted or jnp.issubdtype(output.dtype, jnp.floating))):
            raise InputError(
                f"{name} returns {described(output)} for {wanted[0]} image{'s' * (wanted[0] > 1)}, but {call} must "
                f"return one array of floats, of shape {str(wanted).replace('-1', 'classes')}."
            )
        return output

    try:
        return jax.eval_shape(traced, function, *arguments).shape
    except InputError:
        raise
    except Exception as error:  # The function is the user's, and may raise anything.
        advice = "\nIt is traced by JAX: use jax.numpy in place of NumPy, and jnp.where in place of a Python if."
        advice = advice if isinstance(error, _NEEDS_VALUES) else ""
        raise InputError(f"{name} cannot be traced by JAX as {call}. {cause_of(error)}{advice}") from error


def _floats(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def check_score(name: str, score: Callable[..., Any], shape: Shape, *, thoroughly: bool = True) -> None:
    """`score` is a pytree, and `shape` is that of one image. Our own networks need not be checked `thoroughly`."""
    for batch in _batches(shape) if thoroughly else [(1, *shape)]:
        _check(name, "score(x, s)", score, (_floats(batch), _floats(())), batch)


def check_purifier(name: str, purify: Callable[..., Any], shape: Shape) -> None:
    """As `check_score`."""
    for batch in _batches(shape):
        keys = jax.ShapeDtypeStruct(batch[:1], jax.random.key(0).dtype)
        _check(name, "purify(keys, x)", purify, (keys, _floats(batch)), batch)


def classes_in(name: str, logits: Callable[..., Any], batch: Shape) -> int:
    """The classes of a classifier, checked on a batch of that shape."""
    classes = _check(name, "logits(x)", logits, (_floats(batch),), (batch[0], -1))[1]
    if classes < 2:
        raise InputError(f"{name} returns one value per image; it needs a logit for each of two or more classes.")
    return classes


def count_classes(name: str, logits: Callable[..., Any], shape: Shape) -> int:
    """As `check_score`, and returns the number of classes."""
    of_several, of_one = (classes_in(name, logits, batch) for batch in _batches(shape))
    if of_several != of_one:
        raise InputError(f"{name} returns {of_several} logits an image for five images, and {of_one} for one.")
    return of_one


def require_forward_mode(score: Any, work: str) -> None:
    """Refuse a score that stays in PyTorch. `work` names what needs its tangents."""
    for part in parts_in_torch(score):
        raise InputError(
            f"{work} needs forward-mode derivatives of the score, and {part.torch_name} has none while it stays in "
            "PyTorch. Load it without --in-torch."
        )
