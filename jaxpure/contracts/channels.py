"""Grey and colour: how many channels a function takes, and giving grey images to one that takes three."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxpure.contracts import outputs
from jaxpure.errors import InputError
from jaxpure.protocols import HasChannels, HasImageSize, Images, Keys, Logits, Purify, Role

GREY, COLOUR = 1, 3
_Function = TypeVar("_Function", bound=Callable[..., Any])


def declared_channels(function: object) -> int | None:
    """Those that it says it was trained on. Any other number is something else under that name."""
    channels = function.channels if isinstance(function, HasChannels) else None
    return channels if isinstance(channels, int) and channels in (GREY, COLOUR) else None


def channels_needed(name: str, function: Callable[..., Any], role: Role, sides: tuple[int, ...]) -> int | None:
    """`GREY` or `COLOUR`, or None for a pytree that takes both. One that does not say is traced on images of each."""
    if declared := declared_channels(function):
        return declared
    if isinstance(function, HasImageSize) and function.image_size not in (None, sides[0]):
        return None  # Its size is the fault to tell of.
    errors = {}
    for channels in (GREY, COLOUR):
        try:
            outputs.check_outputs(name, function, role, (*sides, channels))
        except InputError as error:
            errors[channels] = str(error)
    if len(errors) == 2:
        on_grey = "" if errors[GREY] == errors[COLOUR] else f"\nOn one channel: {errors[GREY]}"
        raise InputError(errors[COLOUR] + on_grey)
    return COLOUR if GREY in errors else GREY if COLOUR in errors else None


def usual_channels(function: Callable[..., Any], role: Role, size: int) -> int:
    """Those to make up images with: `COLOUR`, unless it takes only grey."""
    if declared := declared_channels(function):
        return declared
    with contextlib.suppress(InputError):
        outputs.check_outputs("", function, role, (size, size, COLOUR))
        return COLOUR
    return channels_needed(f"The {role}", function, role, (size, size)) or COLOUR


def repeated(x: Images, channels: int | None) -> Images:
    """Grey images over the channels of a colour model. Others stay as they are."""
    return jnp.repeat(x, COLOUR, 3) if (x.shape[3:], channels) == ((GREY,), COLOUR) else x


def for_score(score: Callable[..., Any], x: Images) -> Images:
    """The images that its chain starts from. A score that fails on made-up batches may still take this one."""
    if x.shape[3] == GREY:
        with contextlib.suppress(InputError):
            return repeated(x, channels_needed("The score", score, "score", x.shape[1:3]))
    return x


def grey_like(output: Images, x: Images) -> Images:
    """Where x was `repeated`, the mean of the output's channels."""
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


def taking(name: str, function: _Function, role: Role, shape: outputs.Shape) -> _Function:
    """A classifier or purifier for images of that shape. Those that declare their channels repeat grey themselves."""
    if shape[2] != GREY or declared_channels(function) or channels_needed(name, function, role, shape[:2]) != COLOUR:
        return function
    wrapper: Any = _ColourClassifier if role == "classifier" else _ColourPurifier
    return wrapper(function)
