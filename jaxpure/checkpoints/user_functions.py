"""A user's own score, classifier or purifier, named as package.module:name."""

import dataclasses
import functools
import hashlib
import importlib
import os
import re
import sys
from typing import Any

import jax
import numpy as np

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.probes import Role, probe
from jaxpure.errors import InputError, raised_by_user
from jaxpure.models.tuning import without_cpu_kernel
from jaxpure.protocols import as_pytree

_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")


def is_import_path(name: str) -> bool:
    """Whether the name has the form "package.module:name"."""
    return bool(_IMPORT_PATH.fullmatch(name))


def import_object(name: str) -> Any:
    """The callable at "package.module:name", which may lie in the current folder."""
    if not is_import_path(name):
        raise InputError(f"{name!r} is not of the form package.module:name.")
    module, attribute = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except InputError:
        raise
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InputError(f"Cannot import {name}: {raised_by_user(error) or f'{error}.'}") from error
    if not callable(found):
        raise InputError(f"{name} is a {type(found).__name__}, which cannot be called.")
    return found


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """Stands where a `Model` does. The function is a pytree, and decides its precision itself."""

    source: str
    function: Any

    @classmethod
    def imported(cls, source: str) -> "UserFunction":
        """The function at "package.module:name"."""
        return cls(source, as_pytree(import_object(source)))

    def identity(self) -> dict[str, Any]:
        """Its name and its arrays. `identity_of` adds what it computes.

        It may hold one of our networks. Stored hashes are of their arrays without the CPU kernel, built or not.
        """
        arrays = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(without_cpu_kernel(self.function)))
        return {"sha256": hashlib.sha256(arrays).hexdigest(), "architecture": self.source}


def identity_of(model: Model | UserFunction, role: Role, size: int) -> dict[str, Any]:
    """What must stay the same for a folder's work to go on. A user's function is probed on images of that size."""
    if isinstance(model, Model):
        return model.identity()
    return model.identity() | {"probe": probe(model.function, role, size)}
