"""The fastest correct kernels that `jaxpure doctor` found, cached per kind of device and JAX version."""

import re
from pathlib import Path

import jax

from jaxpure.errors import InputError
from jaxpure.kernels.choice import Kernels, default_kernels, usable
from jaxpure.storage import files
from jaxpure.storage.download import cache_folder

_FORMAT = 1


def _path(device_kind: str) -> Path:
    return cache_folder() / "kernels" / re.sub(r"[^\w.]+", "-", f"{device_kind}-jax-{jax.__version__}.json")


def keep_winners(device_kind: str, precision: str, winners: Kernels, default: Kernels) -> None:
    """Cache the fastest kernels for a device, with the `default` kernels that they were measured against."""
    files.write_json(_path(device_kind), {"format": _FORMAT, precision: {"winners": winners, "default": default}})


def chosen_kernels(precision: str) -> Kernels:
    """The cached fastest kernels for this device, or the default if none are cached or the default has changed."""
    platform, path = jax.default_backend(), _path(jax.local_devices()[0].device_kind)
    default = default_kernels(platform, precision)
    try:
        kept = files.read_json(path, _FORMAT).get(precision) if path.exists() else None
        if kept and tuple(kept["default"]) == default and usable(kept["winners"], platform, precision):
            return tuple(kept["winners"])
    except (InputError, KeyError, TypeError):
        raise InputError(
            f"The cached choice of kernels in {path} is damaged, or was written by a newer version of jaxpure. "
            "Delete the file, or run 'jaxpure doctor' to replace it."
        ) from None
    return default
