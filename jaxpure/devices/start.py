"""What a command does before JAX computes anything."""

import logging
import os
import shlex
import sys

from jaxpure.devices import cluster, compiling
from jaxpure.devices.accelerators import has_tpu, jax_build
from jaxpure.errors import RunError

_log = logging.getLogger("jaxpure")
DETERMINISTIC_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"


def _add_gpu_flags(flags: str) -> None:
    """XLA reads them when it starts. A TPU's compiler may not know them, and would then abort."""
    if not has_tpu() and flags not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


def open_devices(*, with_cpu: bool = False) -> None:
    """Start JAX. `with_cpu` adds the CPU where JAX_PLATFORMS leaves it out, but never in place of what that names."""
    import jax

    asked = jax.config.values["jax_platforms"]
    excludes_cpu = bool(asked) and "cpu" not in asked.split(",")
    if with_cpu and excludes_cpu:
        jax.config.update("jax_platforms", f"{asked},cpu")
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise RunError(f"JAX could not start. {error}\n{_how_to_install() or ''}".strip()) from None
    except AssertionError:  # JAX passes over cuda where there is no GPU, and is then left with nothing.
        found = None
    if found is None or (found == "cpu" and excludes_cpu):
        raise RunError(f"JAX_PLATFORMS is {asked}, but this machine shows no such device.")


def _how_to_install() -> str | None:
    import jax

    if (build := jax_build()) == "cpu":
        return None
    line = f"{shlex.quote(sys.executable)} -m pip install 'jax[{build}]=={jax.__version__}'"
    return f"This machine has {'a TPU' if build == 'tpu' else 'a GPU'}. To install JAX's build for it:\n  {line}"


def unseen_accelerator() -> str | None:
    """A warning for a user whose accelerator JAX does not use, unless they asked for the CPU."""
    import jax

    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu" or not (how := _how_to_install()):
        return None
    return (
        f"JAX sees no accelerator, so everything runs on the CPU, many times slower. {how}\n"
        "If that is installed, look at JAX's own message and at CUDA_VISIBLE_DEVICES. JAX_PLATFORMS=cpu means the CPU."
    )


def start(*, deterministic: bool = False, shared: bool = False, with_cpu: bool = False) -> None:
    """Set XLA's flags, and say if the accelerator goes unused. Work that can be `shared` joins the other hosts."""
    import jax

    if deterministic:
        _add_gpu_flags(DETERMINISTIC_FLAGS)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # They hold other runs' autotuning.
    if shared and (options := cluster.peers()) is not None:
        # Hosts would divide the autotuning of a program among them, and wait for those that never compile it.
        _add_gpu_flags("--xla_gpu_shard_autotuning=false")
        cluster.join(options)
    open_devices(with_cpu=with_cpu)
    if shared:
        cluster.check_hosts()
    if warning := unseen_accelerator():
        _log.warning("%s", warning)
    compiling.follow_compilations()
