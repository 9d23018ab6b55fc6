"""Finding how many channels a function accepts, and adapting grey images to a function that needs three."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxpure.contracts import outputs
from jaxpure.errors import InputError
from jaxpure.protocols import HasChannels, Images, Keys, Logits, Purify, Role, other_size

GREY, COLOUR = 1, 3
_Function = TypeVar("_Function", bound=Callable[..., Any])


def declared_channels(function: object) -> int | None:
    """The number of channels, 1 or 3, that a function declares in its `channels` attribute, or else None."""
    channels = function.channels if isinstance(function, HasChannels) else None
    return channels if isinstance(channels, int) and channels in (GREY, COLOUR) else None


def channels_needed(name: str, function: Callable[..., Any], role: Role, sides: tuple[int, ...]) -> int | None:
    """Return `GREY` or `COLOUR`, or None for a function that accepts both.

    A function that does not declare its channels is traced on both kinds of image.
    """
    if declared := declared_channels(function):
        return declared
    if other_size(function, sides):
        return None  # A later check reports the wrong image size.
    errors = {}
    for channels in (GREY, COLOUR):
        try:
            outputs.check_outputs(name, function, role, (*sides, channels))
        except InputError as error:
            errors[channels] = str(error)
    if len(errors) == 2:
        on_grey = "" if errors[GREY] == errors[COLOUR] else f"\nOn images with one channel: {errors[GREY]}"
        raise InputError(errors[COLOUR] + on_grey)
    return COLOUR if GREY in errors else GREY if COLOUR in errors else None


def usual_channels(function: Callable[..., Any], role: Role, sides: tuple[int, ...]) -> int:
    """The channels of test images for a function: `COLOUR`, unless the function accepts only grey images."""
    if declared := declared_channels(function):
        return declared
    with contextlib.suppress(InputError):
        outputs.check_outputs("", function, role, (*sides, COLOUR))
        return COLOUR
    return channels_needed(f"The {role}", function, role, sides) or COLOUR


def repeated(x: Images, channels: int | None) -> Images:
    """Repeat grey images over the channels of a colour model. Other images stay as they are."""
    return jnp.repeat(x, COLOUR, 3) if (x.shape[3:], channels) == ((GREY,), COLOUR) else x


def for_score(score: Callable[..., Any], x: Images) -> Images:
    """Give the images the channels that a score needs. If the score fails on test batches, x is left unchanged."""
    if x.shape[3] == GREY:
        with contextlib.suppress(InputError):
            return repeated(x, channels_needed("The score", score, "score", x.shape[1:3]))
    return x


def grey_like(output: Images, x: Images) -> Images:
    """Average the output's channels if x was grey and `repeated`."""
    return output.mean(3, keepdims=True) if output.shape[3] != x.shape[3] else output


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ColourClassifier:
    logits: Logits

    def __call__(self, x: Images) -> jax.Array:
        return self.logits(repeated(x, COLOUR))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ColourPurifier:
    purify: Purify

    def __call__(self, keys: Keys, x: Images) -> Images:
        return grey_like(self.purify(keys, repeated(x, COLOUR)), x)


def shape_taken(name: str, function: Callable[..., Any], role: Role, shape: outputs.Shape) -> outputs.Shape:
    """The shape in which a function receives such images: with three channels, if it does not accept grey ones."""
    is_repeated = shape[2] == GREY and channels_needed(name, function, role, shape[:2]) == COLOUR
    return (*shape[:2], COLOUR) if is_repeated else shape


def repeat_grey_channels(name: str, function: _Function, role: Role, shape: outputs.Shape) -> _Function:
    """Adapt a colour classifier or purifier to grey images. A function that declares its channels adapts itself."""
    if declared_channels(function) or shape_taken(name, function, role, shape) == shape:
        return function
    wrapper: Any = _ColourClassifier if role == "classifier" else _ColourPurifier
    return wrapper(function)
