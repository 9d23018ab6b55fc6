"""Which build of JAX this machine's hardware needs. `./run` calls this file before anything is installed."""

from __future__ import annotations  # With too old a Python, `./run` must get as far as saying so.

import shutil
import subprocess
from pathlib import Path

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = "0x1ae0", {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
# CUDA 13 needs at least this driver and compute capability.
_DRIVER, _COMPUTE_CAPABILITY = 580, 7.5


def has_tpu() -> bool:
    """Whether a TPU chip is on the PCI bus, which is how JAX finds one."""
    of_google = [path for path in _PCI.glob("*/vendor") if path.read_text().strip() == _GOOGLE]
    return any(path.with_name("device").read_text().strip() in _TPUS for path in of_google)


def _cuda_build() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode or not answer.stdout.strip():  # As on a login node, which has the program and no GPU.
        return None
    gpus = [line.split(", ") for line in answer.stdout.strip().splitlines()]
    try:
        recent = all(int(v.split(".")[0]) >= _DRIVER and float(level) >= _COMPUTE_CAPABILITY for v, level in gpus)
    except ValueError:  # nvidia-smi gives [N/A] for a value that it lacks. CUDA 12 runs on more devices.
        recent = False
    return "cuda13" if recent else "cuda12"


def jax_build() -> str:
    """The extra in `pip install "jax[...]"`: cuda13, cuda12, tpu or cpu."""
    return _cuda_build() or ("tpu" if has_tpu() else "cpu")


if __name__ == "__main__":
    print(jax_build())
