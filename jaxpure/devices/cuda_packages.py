"""Keeping JAX and PyTorch on one version of CUDA.

NVIDIA's packages of cuDNN, NCCL and NVSHMEM for CUDA 12 and for CUDA 13 have different names but the same files, so pip
installs one over the other. PyTorch's wheels use CUDA 12 up to 2.10, and CUDA 13 from 2.11 on.
"""

import importlib.metadata
import shlex
import sys

from jaxpure.devices.accelerators import jax_build

_VERSIONS = (12, 13)
_SAME_FILES = ("cudnn", "nccl", "nvshmem")
_TORCH_FOR = {"cuda12": "torch<2.11", "cuda13": "torch>=2.11"}


def _installed(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _build_of_torch() -> str | None:
    """The build of JAX that uses the same cuDNN as the installed PyTorch, or None if PyTorch does not use cuDNN."""
    torch = _installed("torch")
    required = " ".join(torch and torch.requires or ())
    return next((f"cuda{version}" for version in _VERSIONS if f"nvidia-cudnn-cu{version}" in required), None)


def _wanted_build(for_hardware: str) -> str:
    """A machine that runs CUDA 13 also runs CUDA 12, so there PyTorch decides."""
    return "cuda12" if (for_hardware, _build_of_torch()) == ("cuda13", "cuda12") else for_hardware


def _install_line(build: str) -> str:
    wanted = [f"jax[{build}]=={importlib.metadata.version('jax')}"]
    if build in _TORCH_FOR and _build_of_torch():
        wanted += [_TORCH_FOR[build], *(["torchvision"] if _installed("torchvision") else [])]
    return _pip("install", *wanted)


def commands_to_install(for_hardware: str) -> list[str]:
    """The commands that install JAX for the hardware's build, and leave one cuDNN for it and PyTorch."""
    build = _wanted_build(for_hardware)
    others = [version for version in _VERSIONS if f"cuda{version}" != build]
    if build not in _TORCH_FOR or not any(_installed(f"nvidia-cudnn-cu{version}") for version in others):
        return [_install_line(build)]
    # Removing one package deletes the files of the other too, so both go.
    names = [f"nvidia-{library}-cu{version}" for library in _SAME_FILES for version in _VERSIONS]
    names += [f"jax-cuda{version}-{part}" for version in others for part in ("plugin", "pjrt")]
    return [_pip("uninstall", "--yes", *filter(_installed, names)), _install_line(build)]


def two_cudnns() -> str | None:
    """A warning with the commands that fix the problem, if this machine has an NVIDIA GPU and both cuDNN packages."""
    has_both = all(_installed(f"nvidia-cudnn-cu{version}") for version in _VERSIONS)
    if not has_both or (build := jax_build()) not in _TORCH_FOR:
        return None
    return "\n  ".join(
        [
            "cuDNN is installed for both CUDA 12 and CUDA 13, and one has replaced the other's files, so JAX or "
            "PyTorch may fail on the GPU. To keep only one version, run:",
            *commands_to_install(build),
        ]
    )
