"""Process-wide JAX settings for the command line. The library never changes them for its callers."""

import importlib.metadata
import os

from jaxpure.download import cache_folder


def configure_jax() -> None:
    """Turn on the persistent compile cache and the faster CPU matrix products, unless the user chose otherwise.

    Must run before JAX is imported.
    """
    # jaxlib 0.10 sends matrix products to YNNPACK, which runs small batched ones on one thread; Eigen is faster.
    # XLA aborts on a flag it does not know, so this one is set only for the version that it was measured on.
    flags = os.environ.get("XLA_FLAGS", "")
    if importlib.metadata.version("jaxlib").startswith("0.10.") and "ynn_fusion_type" not in flags:
        os.environ["XLA_FLAGS"] = (
            f"{flags} --xla_cpu_experimental_ynn_fusion_type=LIBRARY_FUSION_TYPE_REDUCE".strip()
        )
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))
