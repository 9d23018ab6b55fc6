"""A device's memory: choosing a batch size that fits, and retrying with a smaller one when memory runs out."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxpure.errors import RunError

_log = logging.getLogger("jaxpure")
_Result = TypeVar("_Result")

LARGEST_BATCH = 256
_USABLE = 0.75
"""The share of the memory that a batch may fill. The rest is for other weights, results and fragmentation."""
_STATE_BYTES = 2**28
"""The memory that is allowed for each 32x32 image when a batch size is chosen."""


def device_bytes() -> int | None:
    """The bytes that JAX may use on one device. It is None on a CPU, which does not report a limit."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def _control_group_limits(own: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """The limits on this process's memory that a container or a scheduler has set on Linux."""
    for line in own.read_text(encoding="utf-8").splitlines() if own.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # Version 2 has no names of controllers.
            path, name = Path(group.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (path, *path.parents):
                with contextlib.suppress(OSError, ValueError):  # A group without a limit has "max", or no file.
                    yield int((root / controllers / folder / name).read_bytes())


def total_bytes() -> int:
    """The total memory of one device, free or not. CPU devices share the process's memory equally."""
    if limit := device_bytes():
        return limit
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_control_group_limits()]) // jax.local_device_count()


def activation_bytes(shape: tuple[int, ...]) -> float:
    """The bytes that a gradient may keep for a batch of this NHWC shape. The rest is for the step that is running."""
    return _USABLE * _STATE_BYTES * shape[0] * max(1, shape[1] * shape[2] / 32**2)


def memory_of(compiled: jax.stages.Compiled) -> int:
    """The bytes that a program needs on each device, its arguments included."""
    use: Any = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def out_of_memory(error: Exception) -> bool:
    """Whether XLA failed for lack of memory. A program that has run before raises a plain ValueError."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


def fitting_batch(needed: Callable[[int], int], first: int, most: int = LARGEST_BATCH) -> int:
    """The batch size that fills the device, given the bytes that are `needed` at each size. On a CPU it is `first`.

    Each call of `needed` costs a compilation. So the memory at `first` is extrapolated to a batch size that is a power
    of two, which is then checked.
    """
    if (limit := device_bytes()) is None:
        return first

    def room_at(batch: int) -> float:
        try:
            return _USABLE * limit / max(needed(batch), 1)
        except Exception as error:  # Autotuning runs kernels, so compiling too can run out of memory.
            if not out_of_memory(error):
                raise
            return 0.5

    def scaled(batch: int, room: float) -> int:
        return min(most, 2 ** int(math.log2(max(1, batch * room))))

    batch, room = first, room_at(first)
    if scaled(batch, room) > batch:
        batch = scaled(batch, room)
        room = room_at(batch)
    while room < 1 and batch > 1:
        batch = scaled(batch, room)
        room = room_at(batch)
    return batch


def halvings(batch: int) -> list[int]:
    """The batch, half of it, and so on down to 1."""
    return [batch >> times for times in range(batch.bit_length())]


def with_first_that_fits(
    attempt: Callable[[int], _Result], batches: Iterable[int], describe: Callable[[int], str] = "--batch {}".format
) -> _Result:
    """Call `attempt` at ever smaller batches, until one fits in memory. `describe` names a batch in the messages."""
    for index, batch in enumerate(batches):
        if index:
            _log.warning("The device ran out of memory; continuing with %s.", describe(batch))
        try:
            return attempt(batch)
        except Exception as error:
            if not out_of_memory(error):
                raise
    raise RunError(f"The device is out of memory even with {describe(batch)}.")


def equal_parts(rows: range, most: int) -> np.ndarray:
    """Split the rows into the fewest equal parts, so that one shape is compiled. The last row repeats as padding."""
    parts = math.ceil(len(rows) / most)
    return np.arange(parts * math.ceil(len(rows) / parts)).reshape(parts, -1).clip(max=len(rows) - 1) + rows.start


def default_batch(image_size: int) -> int:
    """A batch that fills one device, whatever the model: 16 CIFAR images on a small CPU, 256 on an accelerator.

    On an accelerator it is a first guess, which `fitting_batch` corrects. It allows each CIFAR image 256 MiB.
    """
    limit = device_bytes()
    states = min(64, max(16, 4 * (os.cpu_count() or 1))) if limit is None else min(LARGEST_BATCH, limit // _STATE_BYTES)
    return max(1, int(states * min(1, (32 / image_size) ** 2)))
