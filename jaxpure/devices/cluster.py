"""Joining the other hosts of a job, as the flags or the environment of Slurm or of a TPU pod describe them."""

import dataclasses
import re
import subprocess
from typing import Any

from jaxpure.activity import doing
from jaxpure.devices import launchers
from jaxpure.errors import HOST_LOST, InputError, RunError


@dataclasses.dataclass
class Cluster:
    """The cluster flags, which come before a command's name, and whether this process has joined the other hosts."""

    coordinator: str | None = None
    hosts: int | None = None
    index: int | None = None
    timeout: int = 100
    joined: bool = False
    watchdog: "subprocess.Popen[bytes] | None" = None


cluster = Cluster()
_NOT_FOUND = "JAX cannot find the other hosts. Give --coordinator, --hosts and --host-index."


def _explicit() -> dict[str, Any]:
    if cluster.coordinator is None or cluster.hosts is None or cluster.index is None:
        raise InputError("--coordinator, --hosts and --host-index must be given together. Give all three, or none.")
    if not (address := re.fullmatch(r"(.+):(\d{1,5})", cluster.coordinator)):
        raise InputError(
            f"--coordinator must be the name of host 0 and a free port, such as node1:8476, not {cluster.coordinator}."
        )
    if cluster.index >= cluster.hosts:
        raise InputError(
            f"--host-index counts from 0, so it must be below --hosts {cluster.hosts}, but it is {cluster.index}."
        )
    return {
        "coordinator_address": cluster.coordinator,
        "num_processes": cluster.hosts,
        "process_id": cluster.index,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": cluster.coordinator if address[1] in ("localhost", "127.0.0.1") else None,
    }


def _start_watchdog() -> None:
    """JAX aborts a process whose peer is lost, and no handler runs. So a child process stays to print the error."""
    script = ["sh", "-c", 'read -r line || echo "$0" >&2', f"Error: {HOST_LOST}"]
    cluster.watchdog = subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)


def sign_off() -> None:
    """Tell the watchdog that this process ends of its own accord."""
    if cluster.watchdog:
        cluster.watchdog.communicate(b"\n")
        cluster.watchdog = None


def peers() -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, if there are other hosts that this one has yet to join."""
    if cluster.joined:
        return None
    if (cluster.coordinator, cluster.hosts, cluster.index) != (None, None, None):
        return _explicit()
    if launchers.has_slurm_peers():
        return {"local_device_ids": launchers.slurm_devices()}
    return {} if launchers.has_tpu_peers() else None


@doing("Waiting for the other hosts")
def join(options: dict[str, Any]) -> None:
    """Join the other hosts. This must come before JAX computes anything."""
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    # Only host 0 fills the cache, and its cached program deadlocks with the others' freshly compiled ones.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=cluster.timeout, **options)
    except ValueError:
        raise InputError(_NOT_FOUND) from None
    cluster.joined = True
    _start_watchdog()


def check_hosts() -> None:
    """Refuse hosts that cannot share a job."""
    import jax

    if jax.process_count() > 1 and not jax.distributed.is_initialized():  # A TPU pod's chips connect by default.
        raise InputError(_NOT_FOUND)
    if jax.device_count() != jax.process_count() * jax.local_device_count():
        raise RunError("The hosts of this job have different numbers of devices. Every host must have the same number.")
