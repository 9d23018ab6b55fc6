"""Calling a threat model's methods on NumPy arrays of any number of images, with one compiled program for each."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpure.devices.stored_programs import StoredJit

_compiled = functools.cache(StoredJit)


def on_host(method: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """Apply a bound method of a threat model to arrays that have one row for each image."""
    threat, function = method.__self__, _compiled(method.__func__)  # type: ignore[attr-defined]
    count, width = len(arrays[0]), threat.images_at_once
    parts = []
    for start in range(0, count, width):
        rows = np.arange(start, start + width).clip(max=count - 1)
        parts.append(np.asarray(function(threat, *(np.asarray(array)[rows] for array in arrays))))
    return np.concatenate(parts)[:count]
