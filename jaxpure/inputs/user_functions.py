"""A user's own score, classifier or purifier, named as package.module:name or file.py:name."""

import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpure import objects
from jaxpure.checkpoints.model import Model
from jaxpure.contracts.outputs import described
from jaxpure.errors import InputError, cause_of, raised_by_user
from jaxpure.inputs.probes import probe
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.models.tuning import without_cpu_kernel
from jaxpure.protocols import Role, is_torch_module

_IMPORT_PATH = re.compile(r"(?:[A-Za-z_][\w.]+|[^=]+\.py):[A-Za-z_][\w.]*")


def is_import_path(name: str) -> bool:
    """Whether the name has the form "package.module:name" or "file.py:name", or stands for a caller's object."""
    return objects.under(name) is not None or bool(_IMPORT_PATH.fullmatch(name))


def _import_file(path: Path) -> types.ModuleType:
    """Once in a process, as a module that can import the files beside it."""
    name = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(module: str) -> types.ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not module.endswith(".py"):
        return importlib.import_module(module)
    if (path := Path(module).expanduser()).is_file():
        return _import_file(path.resolve())
    raise InputError(f"There is no file {module}.")


def import_object(name: str) -> Any:
    """The callable at "file.py:name", or at "package.module:name", which may lie in the current folder."""
    if not is_import_path(name):
        raise InputError(f"{name!r} is not of the form package.module:name or file.py:name.")
    module, _, attribute = name.rpartition(":")
    try:
        if (found := objects.under(name)) is None:
            found = functools.reduce(getattr, attribute.split("."), _import(module))
    except InputError:
        raise
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InputError(f"Cannot import {name}: {raised_by_user(error) or f'{error}.'}") from error
    if not callable(found):
        raise InputError(f"{name} is a {type(found).__name__}, which cannot be called.")
    return found


def _makes_a_module(found: Any) -> bool:
    """A score, classifier or purifier takes arguments, so what needs none is there to be called for a module."""
    if isinstance(found, type):
        return issubclass(found, getattr(sys.modules.get("torch.nn"), "Module", ()))
    if not isinstance(found, types.FunctionType | types.MethodType | functools.partial):
        return False
    parameters = inspect.signature(found).parameters.values()
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters)


def made_by(name: str, function: Callable[..., Any], /, **keywords: Any) -> Any:
    """What the user's function returns. Its failure is one of input."""
    try:
        return function(**keywords)
    except InputError:
        raise
    except Exception as error:  # The function is the user's, and may raise anything.
        raise InputError(f"{name}() fails. {cause_of(error)}") from error


def import_callable(name: str) -> Any:
    """As `import_object`, but a function without arguments gives the PyTorch module that it returns."""
    found = import_object(name)
    if not _makes_a_module(found):
        return found
    module = made_by(name, found)
    if not is_torch_module(module):
        raise InputError(f"{name} takes no arguments, so it must return a torch.nn.Module, not {described(module)}.")
    return module


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """Stands where a `Model` does. The function is a pytree, and decides its precision itself."""

    source: str
    function: Any

    def build(self, role: Role, precision: str = "float32", kernels: Collection[str] | None = None) -> Any:
        """The function itself, whatever is asked for."""
        return self.function

    def identity(self) -> dict[str, Any]:
        """Its name and its arrays. `identity_of` adds what it computes.

        It may hold one of our networks. Stored hashes are of their arrays without the CPU kernel, built or not.
        """
        arrays = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(without_cpu_kernel(self.function)))
        return {"sha256": hashlib.sha256(arrays).hexdigest(), "architecture": self.source}


Opened = Model | UserFunction | TorchModel
"""What the name of a score or classifier may stand for."""


def identity_of(model: Opened, role: Role, size: int) -> dict[str, Any]:
    """What must stay the same for a folder's work to go on. A user's function is probed on images of that size."""
    if isinstance(model, Model):
        return model.identity()
    return model.identity() | {"probe": probe(model.build(role), role, size)}
