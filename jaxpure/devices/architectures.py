"""What a GPU's generation can do. Its architecture is a compute capability such as "7.5", or AMD's "gfx90a"."""

import jax

_AMD_WITHOUT_BFLOAT16 = ("gfx900", "gfx906", "gfx10")


def local_architecture() -> str | None:
    """The architecture of the device that JAX computes on, or None if that device is not a GPU."""
    return getattr(jax.local_devices()[0], "compute_capability", None)


def is_nvidia_before(major: int, architecture: str | None) -> bool:
    """Whether the GPU is NVIDIA's, with a compute capability below `major`: 7 is Volta, 8 Ampere and 9 Hopper."""
    own = (architecture or "").partition(".")[0]
    return own.isdigit() and int(own) < major


def fastest_precision(architecture: str | None) -> str:
    """The precision of an accelerator's matrix units, or float32 for a GPU that only emulates half precision."""
    if is_nvidia_before(7, architecture) or (architecture or "").startswith(_AMD_WITHOUT_BFLOAT16):
        return "float32"
    return "float16" if is_nvidia_before(8, architecture) else "bfloat16"
