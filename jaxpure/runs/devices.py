"""The devices that a job runs on: what they are, how much fits them, and going on when it does not."""

import importlib.metadata
import logging
import os
import platform
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

import jaxpure
from jaxpure.errors import RunError
from jaxpure.models.tuning import kernels_in

_log = logging.getLogger("jaxpure")
_Result = TypeVar("_Result")


def environment(networks: Any) -> dict[str, Any]:
    """The versions and the devices in use, and the kernels of a pytree of networks."""
    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")}
    counts = {"count": jax.device_count(), "hosts": jax.process_count()}
    return {
        "versions": {"jaxpure": jaxpure.__version__, "python": platform.python_version(), **versions},
        "device": {"platform": device.platform, "kind": device.device_kind, **counts},
        "kernels": kernels_in(networks),
    }


def default_batch(image_size: int) -> int:
    """Enough to fill one device: 16 CIFAR images on a small CPU, 256 on an accelerator.

    An accelerator is given 256 MiB for each, twice what the deep DDPM++ needs for a float32 gradient.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        states = min(64, max(16, 4 * (os.cpu_count() or 1)))
    else:
        states = min(256, (device.memory_stats() or {}).get("bytes_limit", 2**34) // 2**28)
    return max(1, int(states * min(1, (32 / image_size) ** 2)))


def out_of_memory(error: Exception) -> bool:
    """Whether XLA failed for lack of device memory."""
    return "RESOURCE_EXHAUSTED" in str(error)


def with_first_that_fits(
    attempt: Callable[[int], _Result], batches: Iterable[int], describe: Callable[[int], str]
) -> _Result:
    """`attempt` at ever smaller batches, until the memory suffices. `describe` words a batch for the messages."""
    for index, batch in enumerate(batches):
        if index:
            _log.warning("The device ran out of memory; going on with %s.", describe(batch))
        try:
            return attempt(batch)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not out_of_memory(error):
                raise
    raise RunError(f"The device is out of memory even with {describe(batch)}.")
