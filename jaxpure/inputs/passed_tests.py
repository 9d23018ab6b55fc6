"""Remembering that a model has passed a test of its guessed settings, so that a later command need not repeat it."""

import hashlib
from typing import Any

import jax
import numpy as np

from jaxpure.devices.stored_programs import stored_path, write_entry


class PassRecord:
    """A cached record that a `test` passed on a pytree of `inputs`, which holds a model and its images.

    `test` is the test's name with its options. The record's key is that of a stored program, combined with a hash of
    every array. Failures are not recorded.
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
        """Whether an earlier command passed the same test on the same inputs."""
        return bool(self._path and self._path.exists())

    def keep(self) -> None:
        """Record a pass, if the cache can be written."""
        if self._path:
            write_entry(self._path, True)
