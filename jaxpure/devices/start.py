"""What a command does before JAX computes anything."""

import logging
import os

from jaxpure.devices import cluster, compiling
from jaxpure.devices.accelerators import has_tpu, jax_build
from jaxpure.devices.cuda_packages import commands_to_install, two_cudnns
from jaxpure.errors import InputError, RunError

_log = logging.getLogger("jaxpure")
DETERMINISTIC_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"


def _add_gpu_flags(flags: str) -> None:
    """XLA reads them when it starts. A TPU's compiler may not know them, and would then abort."""
    if not has_tpu() and flags not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


def open_devices(*, in_torch: bool = False) -> None:
    """Start JAX. Callbacks need the CPU, so it is added to the platforms in JAX_PLATFORMS, but never replaces them.

    With `in_torch`, JAX allocates a GPU's memory as needed, instead of three quarters at once, to leave some for
    PyTorch.
    """
    import jax

    if in_torch:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    asked = jax.config.values["jax_platforms"]
    excludes_cpu = bool(asked) and "cpu" not in asked.split(",")
    if excludes_cpu:
        jax.config.update("jax_platforms", f"{asked},cpu")
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise RunError(f"JAX could not start. {error}\n{_how_to_install() or ''}".strip()) from None
    finally:
        if excludes_cpu:
            jax.config.update("jax_platforms", asked)
    if found == "cpu" and excludes_cpu:  # JAX skips cuda where there is no GPU.
        raise RunError(
            f"JAX_PLATFORMS is {asked}, but JAX found no such device on this machine. Unset the variable, or set "
            "JAX_PLATFORMS=cpu to run on the CPU."
        )
    if in_torch and excludes_cpu:
        try:
            jax.local_devices(backend="cpu")
        except RuntimeError:
            raise InputError(
                "Running a module in PyTorch through a callback needs JAX's CPU device, but JAX has already started "
                f"without one. Set JAX_PLATFORMS={asked},cpu."
            ) from None


def _how_to_install() -> str | None:
    if (build := jax_build()) == "cpu":
        return None
    lines = "\n  ".join(commands_to_install(build))
    return f"This machine has {'a TPU' if build == 'tpu' else 'a GPU'}. To install JAX's build for it:\n  {lines}"


def unseen_accelerator() -> str | None:
    """A warning for a user whose accelerator JAX does not use, unless they asked for the CPU."""
    import jax

    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu" or not (how := _how_to_install()):
        return None
    return (
        f"JAX sees no accelerator, so everything runs on the CPU, many times slower. {how}\n"
        "If that build is already installed, check JAX's own message and CUDA_VISIBLE_DEVICES. To choose the CPU and "
        "silence this warning, set JAX_PLATFORMS=cpu."
    )


def start(*, deterministic: bool = False, shared: bool = False, in_torch: bool = False) -> None:
    """Set XLA's flags, start JAX and warn if an accelerator is unused. With `shared`, also join the other hosts."""
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")  # As `true_float32`, for every thread of a command.
    if jax.config.values["jax_platforms"] != "cpu" and (warning := two_cudnns()):
        _log.warning("%s", warning)
    if deterministic:
        _add_gpu_flags(DETERMINISTIC_FLAGS)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # They hold other runs' autotuning.
    if shared and (options := cluster.peers()) is not None:
        # Hosts would divide the autotuning of a program among them, and wait for those that never compile it.
        _add_gpu_flags("--xla_gpu_shard_autotuning=false")
        cluster.join(options)
    open_devices(in_torch=in_torch)
    if shared:
        cluster.check_hosts()
    if warning := unseen_accelerator():
        _log.warning("%s", warning)
    compiling.follow_compilations()
