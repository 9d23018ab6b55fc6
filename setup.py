"""The build of the CPU kernel. Everything else about the package is in setup.cfg."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("jaxpure/kernels/cpu")
# What `jax.ffi.include_dir()` returns, without the rest of JAX.
XLA_HEADERS = Path(find_spec("jaxlib").origin).parent / "include"

kernel = Extension(
    "jaxpure.kernels.cpu._built",
    sources=[path.as_posix() for path in sorted(SOURCES.glob("*.cc"))],
    depends=[path.as_posix() for path in sorted(SOURCES.glob("*.h"))],
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"),
        *("-isystem", str(XLA_HEADERS)),
    ],
    optional=True,  # Without a compiler the install goes on, and runs take the slower path.
)
setup(ext_modules=[kernel])
