"""Converting and checking the images and keys that a caller passes to jaxpure's functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.contracts.channels import declared_channels, grey_like, repeated
from jaxpure.errors import InputError
from jaxpure.protocols import ChecksShape, Images, Keys

_Call = TypeVar("_Call", bound=Callable[..., Images])
_HIGHEST_MEAN = 2
"""Noise or an attack can move single pixels outside [0, 1], but never raises their mean above this value."""


def as_batch(x: Any) -> Images:
    """Refuse anything but a batch of NHWC images or states."""
    x = jnp.asarray(x)
    if x.ndim != 4 or (x.shape[3] > 4 and (x.shape[1] == 3 or x.shape[1:3] == (1, x.shape[3]))):
        raise InputError(f"Images must be a batch of shape (batch, height, width, channels), not {x.shape}.")
    return x


def as_images(x: Any) -> Images:
    """Convert a batch of NHWC floats in [0, 1], or of uint8, to floats, and refuse anything else."""
    x = as_batch(x)
    if x.dtype == jnp.uint8:
        return jnp.asarray(np.arange(256, dtype=np.float32) / 255)[x]  # XLA would multiply by a rounded 1 / 255.
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(f"Images must be floats in [0, 1] or uint8, not {x.dtype}.")
    if not isinstance(x, jax.core.Tracer) and x.is_fully_addressable:
        with jax.ensure_compile_time_eval():
            if (mean := float(x.mean(dtype=jnp.float32))) > _HIGHEST_MEAN:
                raise InputError(
                    f"Float images must lie in [0, 1], but these have a mean of {mean:.3g}. Divide them by 255."
                )
    return x


def check_keys(keys: Any, images: Images) -> None:
    """Refuse anything but one key for each image."""
    is_typed = isinstance(keys, jax.Array) and jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    shape = getattr(keys, "shape", None)
    if shape != ((len(images),) if is_typed else (len(images), 2)):
        is_single = shape == (() if is_typed else (2,)) and (is_typed or keys.dtype == jnp.uint32)
        given = "a single key" if is_single else f"an array of shape {shape}" if shape else f"a {type(keys).__name__}"
        raise InputError(
            f"Each of the {len(images)} images needs its own random key, but the argument keys is {given}. "
            f"Use jaxpure.image_keys(seed, range({len(images)})), or jax.random.split(key, {len(images)})."
        )


def check_shape_for(function: object, shape: tuple[int, ...]) -> None:
    """Refuse images of a shape that the function's weights do not support, if the function can check that."""
    if isinstance(function, ChecksShape):
        function.check_shape(shape)


def checks_arguments(call: _Call) -> _Call:
    """Decorate a purifier's `__call__` to check its arguments. A colour purifier then accepts grey images too."""

    @functools.wraps(call)
    def checked(purifier: Any, keys: Keys, x: Images) -> Images:
        x = as_images(x)
        check_shape_for(purifier, x.shape[1:])
        if getattr(purifier, "random", True):
            check_keys(keys, x)
        channels = declared_channels(purifier)
        inside = repeated(x, channels)
        if channels not in (None, inside.shape[3]):
            raise InputError(
                f"This purifier expects images with {channels} channel{'s' * (channels != 1)}, but got a batch of "
                f"shape {x.shape}."
            )
        return grey_like(call(purifier, keys, inside), x)

    return cast(_Call, checked)
