"""The devices that a job runs on: what they are, and about how much fits them."""

import importlib.metadata
import os
import platform
from typing import Any

import jax

import jaxpure
from jaxpure.devices.memory import LARGEST_BATCH, device_bytes
from jaxpure.models.tuning import kernels_in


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
    """Enough to fill one device, whatever the model: 16 CIFAR images on a small CPU, 256 on an accelerator.

    There it is a first guess, which `fitting_batch` corrects. It allows each CIFAR image 256 MiB.
    """
    limit = device_bytes()
    states = min(64, max(16, 4 * (os.cpu_count() or 1))) if limit is None else min(LARGEST_BATCH, limit // 2**28)
    return max(1, int(states * min(1, (32 / image_size) ** 2)))
