"""Describing the software and the devices that a job runs on."""

import importlib.metadata
import platform
from typing import Any

import jax

import jaxpure
from jaxpure.devices.architectures import local_architecture
from jaxpure.models.tuning import kernels_in


def environment(networks: Any) -> dict[str, Any]:
    """Describe the versions and the devices in use, and the kernels that a pytree of networks uses."""
    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")}
    counts = {"count": jax.device_count(), "hosts": jax.process_count()}
    of_gpu = {"architecture": architecture} if (architecture := local_architecture()) else {}
    return {
        "versions": {"jaxpure": jaxpure.__version__, "python": platform.python_version(), **versions},
        "device": {"platform": device.platform, "kind": device.device_kind, **of_gpu, **counts},
        "kernels": kernels_in(networks),
    }
