"""A user's own score, classifier or purifier, named as package.module:name or file.py:name."""

import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpure.checkpoints.model import Model
from jaxpure.contracts.outputs import described
from jaxpure.devices.program_folder import program_folder
from jaxpure.errors import InputError, cause_of, raised_by_user
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.models.tuning import with_hashed_arrays
from jaxpure.names import Named, is_import_path
from jaxpure.protocols import Role, is_torch_module


def _import_file(path: Path) -> types.ModuleType:
    """Import a file once in a process, as a module that can import the files beside it."""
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
    program_folder.close()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not module.endswith(".py"):
        return importlib.import_module(module)
    if (path := Path(module).expanduser()).is_file():
        return _import_file(path.resolve())
    raise InputError(f"The file {module} does not exist.")


def import_object(named: Named) -> Any:
    """Return the caller's own callable, or import the one at "file.py:name" or "package.module:name"."""
    found = named.source
    if isinstance(found, str):
        if not is_import_path(found):
            raise InputError(f"{found!r} is not of the form package.module:name or file.py:name.")
        module, _, attribute = found.rpartition(":")
        try:
            found = functools.reduce(getattr, attribute.split("."), _import(module))
        except InputError:
            raise
        except Exception as error:  # Importing runs the user's code, which may raise anything.
            raise InputError(f"Cannot import {named.name}: {raised_by_user(error) or f'{error}.'}") from error
    if not callable(found):
        raise InputError(f"{named.name} is a {type(found).__name__}, which cannot be called.")
    return found


def _makes_a_module(found: Any) -> bool:
    """A score or classifier takes arguments, so a callable that needs none must be a factory of a module."""
    if isinstance(found, type):
        return issubclass(found, getattr(sys.modules.get("torch.nn"), "Module", ()))
    if not isinstance(found, types.FunctionType | types.MethodType | functools.partial):
        return False
    parameters = inspect.signature(found).parameters.values()
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters)


def call_factory(name: str, function: Callable[..., Any], /, **keywords: Any) -> Any:
    """Call the user's factory, and report its failure as bad input."""
    try:
        return function(**keywords)
    except InputError:
        raise
    except Exception as error:  # The function is the user's, and may raise anything.
        raise InputError(f"Calling {name}() raised an error. {cause_of(error)}") from error


def import_model(named: Named) -> Any:
    """Import the user's score or classifier. A function without arguments is called, and must return a module."""
    found = import_object(named)
    if not _makes_a_module(found):
        return found
    module = call_factory(named.name, found)
    if not is_torch_module(module):
        raise InputError(
            f"{named} returned {described(module)}. It has no required arguments, so it was called as a factory, "
            "which must return a torch.nn.Module."
        )
    return module


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """A user's JAX function that is used like a `Model`. It is a pytree, and it controls its own precision."""

    source: str
    function: Any

    def build(self, role: Role, precision: str = "float32", kernels: Collection[str] | None = None) -> Any:
        """Return the function unchanged, for any role and precision."""
        return self.function

    def identity(self) -> dict[str, Any]:
        """The function's name, and a hash of its arrays that is the same with and without the CPU kernel."""
        arrays = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(with_hashed_arrays(self.function)))
        return {"sha256": hashlib.sha256(arrays).hexdigest(), "architecture": self.source}


Opened = Model | UserFunction | TorchModel
"""The kinds of model that the name of a score or a classifier can refer to."""
