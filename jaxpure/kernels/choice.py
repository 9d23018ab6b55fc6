"""Which kernels a network can use, and which it uses by default until `jaxpure doctor` finds faster ones."""

import functools
import logging
from collections.abc import Collection
from typing import NamedTuple

from jaxpure.kernels.cpu import library

Kernels = tuple[str, ...]
"""Names from `KERNELS`. Without any, a network runs on XLA's own operations."""

_log = logging.getLogger("jaxpure")


class Kernel(NamedTuple):
    """Where a kernel applies. `platform` is a JAX backend. Kernels for one `part` of a network exclude each other."""

    platform: str
    precisions: tuple[str, ...]
    part: str


KERNELS = {
    "fused-cpu": Kernel("cpu", ("float32",), "convolution"),
    "winograd": Kernel("cpu", ("float32",), "convolution"),
    "split-products": Kernel("gpu", ("bfloat16", "float16"), "1x1 layers"),
    "cudnn-attention": Kernel("gpu", ("bfloat16", "float16"), "attention"),
    "pallas-norm": Kernel("gpu", ("bfloat16", "float16"), "normalisation"),
}


def candidates(platform: str, precision: str) -> Kernels:
    """The kernels written for a platform and precision. Only a trial shows whether one runs, and is faster."""
    return tuple(
        name for name, kernel in KERNELS.items() if kernel.platform == platform and precision in kernel.precisions
    )


@functools.cache
def _best_on_the_cpu() -> str:
    try:
        library.load()
    except library.Unavailable as reason:
        _log.warning(
            "jaxpure's compiled CPU kernel is not available, so networks will run more slowly: %s. "
            "Reinstall jaxpure to build the kernel.",
            reason,
        )
        return "winograd"
    return "fused-cpu"


def default_kernels(platform: str, precision: str) -> Kernels:
    """The default kernels. The CPU's was measured to be fastest; the GPU's moves fewer bytes by XLA's own count."""
    if (platform, precision) == ("cpu", "float32"):
        return (_best_on_the_cpu(),)
    return ("split-products",) if "split-products" in candidates(platform, precision) else ()


def usable(kernels: Collection[str], platform: str, precision: str) -> bool:
    """Whether kernels that were chosen elsewhere or earlier can be used on this platform and in this precision."""
    written_for_it = set(kernels) <= set(candidates(platform, precision))
    return written_for_it and ("fused-cpu" not in kernels or _best_on_the_cpu() == "fused-cpu")
