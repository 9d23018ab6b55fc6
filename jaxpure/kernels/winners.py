"""The kernels that `jaxpure doctor` found right and fastest, kept in the cache per kind of device and JAX version."""

import re
from collections.abc import Mapping
from pathlib import Path

import jax

from jaxpure import files
from jaxpure.download import cache_folder
from jaxpure.errors import InputError
from jaxpure.kernels.choice import Kernels, default_kernels, usable

_FORMAT = 1


def _path(device_kind: str) -> Path:
    return cache_folder() / "kernels" / re.sub(r"[^\w.]+", "-", f"{device_kind}-jax-{jax.__version__}.json")


def keep_winners(device_kind: str, winners: Mapping[str, Kernels]) -> Path:
    """`winners` is by precision, and replaces all earlier ones."""
    files.write_json(path := _path(device_kind), {"format": _FORMAT, "winners": winners})
    return path


def chosen_kernels(precision: str) -> Kernels:
    """For this process's device: the winners if there are any, and else the platform's default."""
    platform, path = jax.default_backend(), _path(jax.local_devices()[0].device_kind)
    try:
        winners = files.read_json(path, _FORMAT)["winners"].get(precision)
    except FileNotFoundError:
        winners = None
    except (InputError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged or of a newer jaxpure. Delete it, or run 'jaxpure doctor'.") from None
    is_usable = winners is not None and usable(winners, platform, precision)
    return tuple(winners) if is_usable else default_kernels(platform, precision)
