"""Reading the environment of Slurm or of a TPU pod: whether this process has peers, and which GPUs are its own."""

import logging
import os
import urllib.request

from jaxpure.devices.accelerators import has_tpu
from jaxpure.errors import InputError

_log = logging.getLogger("jaxpure")


def _listed(variable: str) -> list[str]:
    return [item for item in os.environ.get(variable, "").split(",") if item]


def _typed_in_a_slurm_shell() -> bool:
    """`srun --pty` gives its first task a terminal. Steps that are started from there inherit the variable alone."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def has_slurm_peers() -> bool:
    """Whether srun started this command several times. A batch script's own shell is not a job step."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return False
    if alone := _typed_in_a_slurm_shell():
        _log.warning(
            "This command was started from an interactive 'srun --pty' shell, so it runs as a single process on the "
            "devices that it sees, without joining the job's other tasks."
        )
    return not alone


def slurm_devices() -> list[int]:
    """This task's GPUs, by their place among those that it sees. An empty list means all of them."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(index) for index in _listed("JAX_LOCAL_DEVICE_IDS")]
    visible = len(_listed("CUDA_VISIBLE_DEVICES") or _listed("ROCR_VISIBLE_DEVICES"))
    on_node, tasks = int(os.environ.get("SLURM_GPUS_ON_NODE", visible)), len(_listed("SLURM_GTIDS"))
    own = int(os.environ.get("SLURM_LOCALID", 0))
    if not visible:  # Slurm does not manage the GPUs, if there are any.
        return [] if tasks == 1 else [own]
    if visible < on_node or tasks == 1:
        return []
    if not tasks:
        return [own]
    if visible % tasks:
        raise InputError(
            f"{tasks} Slurm tasks cannot share this node's {visible} GPUs evenly. Start one task per GPU or per node."
        )
    return list(range(own * visible // tasks, (own + 1) * visible // tasks))


def _workers_of_a_cloud_vm() -> list[str]:
    """Cloud TPU VMs name a pod's workers in their metadata, and not in variables. A notebook has neither."""
    if "TPU_SKIP_MDS_QUERY" in os.environ:
        return []
    host = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{host}/computeMetadata/v1/instance/attributes/worker-network-endpoints"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, None, {"Metadata-Flavor": "Google"}), timeout=3
        ) as reply:
            return reply.read().decode().split(",")
    except OSError as error:
        getattr(error, "close", lambda: None)()  # An HTTP error is also the open response.
        return []


def has_tpu_peers() -> bool:
    """Whether this is one of several workers of a TPU pod."""
    if not has_tpu():
        return False
    workers = _listed("TPU_PROCESS_ADDRESSES") or _listed("TPU_WORKER_HOSTNAMES") or _workers_of_a_cloud_vm()
    return len(workers) > 1 or int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1
