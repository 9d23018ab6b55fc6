"""A key for a compiled program that is known before the program is traced.

Tracing one of jaxpure's own functions is a pure function of its arguments' structure and types, of the source, of the
libraries and their settings, and of the machine. The key covers all of those. Anything that cannot be described in
full, such as a closure or a user's object, has no key.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import platform
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpure.devices.memory import total_bytes

_KNOWN_PACKAGES = ("jaxpure", "flax", "builtins")
_LIBRARIES = ("jax", "flax", "optax", "ott", "opt_einsum", "ml_dtypes", "numpy", "scipy", "pillow")
_VARIABLES = ("JAX", "XLA", "TF_", "FLAX", "DNNL", "ONEDNN")
_PROCESSOR_FACTS = ("model name", "flags", "Features", "CPU part")


class Indescribable(Exception):
    """A value may hold state that a description would miss."""


def _installed() -> list[str]:
    """The name and version of each library that a trace may run, in the order in which imports find them."""
    names = (path.name for folder in sys.path for path in sorted(Path(folder).glob("*.dist-info")))
    return [name for name in names if name.lower().startswith(_LIBRARIES)]


def _processor() -> list[str]:
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    return [line for line in first.splitlines() if line.startswith(_PROCESSOR_FACTS)] or [platform.processor()]


@functools.cache
def _machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    software = sys.version, jax.__version__, jax.local_devices()[0].client.platform_version, _installed()
    return repr((software, platform.machine(), _processor(), os.cpu_count(), cores, total_bytes()))


def _name(thing: Any) -> str:
    """The name of a class or a function at the top of one of the known packages' modules."""
    module, name = thing.__module__, thing.__qualname__
    # A translated PyTorch module keeps state outside its pytree.
    if module.partition(".")[0] not in _KNOWN_PACKAGES or module.startswith("jaxpure.pytorch") or "<" in name:
        raise Indescribable(f"{module}.{name}")
    return f"{module}.{name}"


def described(value: Any) -> Any:
    """A static value as nested lists of text, which are the same in every process."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return [kind.__name__, str(value.dtype), repr(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, type):
        return _name(value)
    if kind is types.FunctionType and not value.__closure__:
        return [_name(value), described((value.__defaults__, value.__kwdefaults__, vars(value)))]
    if kind is functools.partial:
        return ["partial", described((value.func, value.args, value.keywords))]
    if isinstance(value, enum.Enum):
        return [_name(kind), value.name]
    if isinstance(value, tuple | list):
        return [_name(kind), *map(described, value)]
    if isinstance(value, Mapping):
        return [_name(kind), *map(described, value.items())]
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        return [_name(kind), described(vars(value))]
    raise Indescribable(f"{kind.__module__}.{kind.__qualname__}")


def _structure(tree: Any) -> Any:
    if (node := tree.node_data()) is None:
        return "*"
    return [described(node), *map(_structure, tree.children())]


def program_key(source: str, function: Any, arguments: tuple[Any, ...]) -> str:
    """The key of `function` on those arguments, under the `source_digest` and JAX's present settings.

    `function` is any static value that distinguishes the jitted function from others.
    """
    leaves, tree = jax.tree.flatten(arguments)
    forms = [(aval.shape, str(aval.dtype), aval.weak_type) for aval in map(jax.typeof, leaves)]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    settings = sorted(jax.config.values.items())
    parts = source, _machine(), variables, settings, described(function), _structure(tree), forms
    return hashlib.sha256(repr(parts).encode()).hexdigest()
