"""Compiled programs that a later command loads without tracing them.

JAX's compile cache is keyed on the lowered program, so even a hit costs the tracing and the lowering, which take
seconds for a U-Net's gradient. These programs are keyed on what the tracing starts from. They are stored only in a
command's own process, and only for a single CPU device.
"""

import contextlib
import functools
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from jaxpure.devices.program_folder import program_folder
from jaxpure.devices.program_keys import Indescribable, program_key
from jaxpure.storage import files

_Result = TypeVar("_Result")

_FOREIGN_CALL = re.compile(r"custom_call @(?!jaxpure_)")
"""Callbacks and LAPACK's routines are set up while a program is lowered, so such a program must be lowered again."""
_CACHE_SWITCH = "jax_enable_compilation_cache"


def _folder() -> Path | None:
    if program_folder.path and jax.config.values[_CACHE_SWITCH]:
        return program_folder.path if jax.default_backend() == "cpu" and jax.device_count() == 1 else None
    return None


def stored_path(function: Any, arguments: tuple[Any, ...]) -> Path | None:
    """The path at which a program is stored under its `program_key`, or None without a key or a folder."""
    if folder := _folder():
        with contextlib.suppress(Indescribable):
            return folder / program_key(program_folder.source, function, arguments)
    return None


@contextlib.contextmanager
def _past_jaxs_cache() -> Iterator[None]:
    """XLA serialises an executable that it has read from JAX's cache without its code, and says so only at a call."""
    jax.config.update(_CACHE_SWITCH, False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update(_CACHE_SWITCH, True)
        compilation_cache.reset_cache()


def write_entry(path: Path, value: Any) -> None:
    """Store a value with a checksum, unless the source was edited meanwhile, or the folder is full or read-only."""
    if program_folder.is_source_unchanged:
        with contextlib.suppress(OSError), files.atomic(path) as partial:
            partial.write_bytes(zlib.compress(pickle.dumps(value), 1))


def _read_entry(path: Path) -> Any:
    return pickle.loads(zlib.decompress(path.read_bytes()))


def remembered(name: Any, arguments: tuple[Any, ...], trace: Callable[[], _Result]) -> _Result:
    """Return the result of `trace`, or the result that an earlier command stored.

    The result may depend on the shapes of arrays, but not on their values. `name` identifies what is traced, and must
    include every option that is not among the `arguments`.
    """
    if not (path := stored_path(name, arguments)):
        return trace()
    with contextlib.suppress(Exception):  # The entry is missing or damaged.
        return _read_entry(path)
    write_entry(path, result := trace())
    return result


def _compile_into(path: Path, function: Callable[..., Any], donate: Any, arguments: Any) -> jax.stages.Compiled:
    # A new function object shares no executable with an earlier call, which may have come from JAX's cache.
    lowered = jax.jit(functools.partial(function), donate_argnums=donate).lower(*arguments)
    if _FOREIGN_CALL.search(lowered.as_text()):
        return lowered.compile()
    with _past_jaxs_cache():
        compiled = lowered.compile()
    with contextlib.suppress(Exception):  # JAX cannot serialise every program.
        write_entry(path, serialize_executable.serialize(compiled))
    return compiled


def stored_program(function: Callable[..., Any], donate: Any, arguments: tuple[Any, ...]) -> jax.stages.Compiled | None:
    """Load the compiled function for these arguments, or compile and store it. Return None if it cannot be stored."""
    if not (path := stored_path((function, donate), arguments)):
        return None
    with contextlib.suppress(Exception):  # The entry is missing or damaged, which can show in many ways.
        return serialize_executable.deserialize_and_load(*_read_entry(path))
    return _compile_into(path, function, donate, arguments)


def signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The key that distinguishes the programs of one function within a process."""
    leaves, structure = jax.tree.flatten(arguments)
    return structure, *map(jax.typeof, leaves)


def may_be_stored(arguments: tuple[Any, ...]) -> bool:
    """Whether the folder is in use, and a call on those arguments is not itself being traced."""
    return bool(_folder()) and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))


class StoredJit:
    """Like `jax.jit`, except that a command loads the compiled programs with `stored_program` where it can."""

    def __init__(self, function: Callable[..., Any], donate: Any = ()) -> None:
        self._function, self._donate, self.program = function, donate, jax.jit(function, donate_argnums=donate)
        self._programs: dict[Any, Callable[..., Any]] = {}
        self.lower = self.program.lower

    def __call__(self, *arguments: Any) -> Any:
        if not may_be_stored(arguments):
            return self.program(*arguments)
        if (key := signature(arguments)) not in self._programs:
            self._programs[key] = stored_program(self._function, self._donate, arguments) or self.program
        return self._programs[key](*arguments)
