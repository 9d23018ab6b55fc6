"""Joining the other hosts of a job, from flags or from what Slurm and TPU machines tell."""

import dataclasses
import importlib.util
import os
import re
import subprocess
from pathlib import Path

from jaxpure.errors import HOST_LOST, InputError, RunError


@dataclasses.dataclass
class Cluster:
    """The flags that stand before a command."""

    coordinator: str | None = None
    hosts: int | None = None
    index: int | None = None
    timeout: int = 100
    joined: bool = False
    watchdog: "subprocess.Popen[bytes] | None" = None


cluster = Cluster()


def _on_tpu() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and importlib.util.find_spec("libtpu"))


def _explicit() -> dict[str, object]:
    if cluster.coordinator is None or cluster.hosts is None or cluster.index is None:
        raise InputError("--coordinator, --hosts and --host-index go together.")
    if not (address := re.fullmatch(r"(.+):(\d{1,5})", cluster.coordinator)):
        raise InputError(
            f"--coordinator is the name and a free port of host 0, as node1:8476, not {cluster.coordinator}."
        )
    if cluster.index >= cluster.hosts:
        raise InputError(f"--host-index counts from 0, so it must be below --hosts {cluster.hosts}.")
    return {
        "coordinator_address": cluster.coordinator,
        "num_processes": cluster.hosts,
        "process_id": cluster.index,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": cluster.coordinator if address[1] in ("localhost", "127.0.0.1") else None,
    }


def _start_watchdog() -> None:
    """JAX aborts a process whose peer is lost, past any handler. A child outlives it, to say what that means."""
    script = ["sh", "-c", 'read -r line || echo "$0" >&2', f"Error: {HOST_LOST}"]
    cluster.watchdog = subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)


def sign_off() -> None:
    """Tell the watchdog that this process ends of its own accord."""
    if cluster.watchdog:
        cluster.watchdog.communicate(b"\n")
        cluster.watchdog = None


def join() -> None:
    """Call before JAX computes anything. Does nothing on a single host."""
    if cluster.joined:
        return
    if (cluster.coordinator, cluster.hosts, cluster.index) != (None, None, None):
        options = _explicit()
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or _on_tpu():  # A batch script's own shell has no step.
        options = {}
    else:
        return
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=cluster.timeout, **options)  # type: ignore[arg-type]
    except ValueError:
        if not _on_tpu():  # A notebook's TPU belongs to no pod, and works alone.
            raise InputError("JAX cannot find the other hosts. Give --coordinator, --hosts and --host-index.") from None
        return
    cluster.joined = True
    _start_watchdog()
    if jax.default_backend() == "cpu":
        # Only host 0 fills the cache, and its cached program deadlocks with the others' freshly compiled ones.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.device_count() != jax.process_count() * jax.local_device_count():
        raise RunError("Every host of a job must have the same number of devices.")
