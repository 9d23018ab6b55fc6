"""What machines with accelerators show a process, staged on one without."""

import functools
import os
import resource
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxpure.devices import accelerators

H100, V100 = "580.95.05, 9.0", "580.95.05, 7.0"


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def show_gpus(monkeypatch, folder, *lines, status=0):
    """`lines` are nvidia-smi's answer, one for each GPU."""
    program(folder / "bin/nvidia-smi", "".join(f"echo '{line}'\n" for line in lines) + f"exit {status}")
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")


def use_gpu(monkeypatch, architecture, number=0):
    """JAX says that it computes on such a GPU."""
    facts = {"platform": "gpu", "device_kind": "GPU", "compute_capability": architecture, "local_hardware_id": number}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [types.SimpleNamespace(**facts)])


def show_pci_device(monkeypatch, folder, vendor, device):
    (slot := folder / "pci/0000:00:04.0").mkdir(parents=True, exist_ok=True)
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "device").write_text(f"{device}\n")
    monkeypatch.setattr(accelerators, "_PCI", slot.parent)


def show_tpu(monkeypatch, folder):
    show_pci_device(monkeypatch, folder, "0x1ae0", "0x0063")


@functools.cache
def full_memory():
    """What JAX raises when a program that has run before finds no memory for its result."""
    if not Path("/proc/self/statm").exists():
        pytest.skip("needs Linux's limit on a process's address space")
    fill, one = jax.jit(lambda x: jnp.full(2**26, x)), jnp.float32(1)
    fill(one).block_until_ready()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, before[1]))
    try:
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as raised:
            [result.block_until_ready() for result in [fill(one) for _ in range(16)]]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    return type(raised.value)(*raised.value.args)
