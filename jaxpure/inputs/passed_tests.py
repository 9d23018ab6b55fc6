"""Remembering that a model has passed a test of its guessed settings, so that a later command need not repeat it."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxpure.devices.stored_programs import stored_path, write_entry


class PassRecord:
    """The record of a `test`, which is its name with its options, on a pytree of `inputs`: a model and its images.

    Its key is that of a stored program, together with the value of every array. Only a pass is kept.
    """

    def __init__(self, test: Any, inputs: tuple[Any, ...]) -> None:
        self._path = None
        if path := stored_path(test, inputs):
            values = hashlib.sha256()
            for leaf in jax.tree.leaves(inputs):
                values.update(np.ascontiguousarray(leaf).view(np.uint8).data)
            self._path = path.with_name(f"{path.name}-{values.hexdigest()}.passed")

    @property
    def exists(self) -> bool:
        """Whether an earlier command passed this very test."""
        return bool(self._path and self._path.exists())

    def keep(self) -> None:
        """Record a pass, if the cache can be written."""
        if self._path:
            write_entry(self._path, True)
