"""Whether a process joins others, and with which GPUs. Slurm's variables are as srun 22.05 set them."""

import functools
import os
import pty
import subprocess
import sys

import jax
import pytest

from jaxpure.devices import cluster, launchers
from jaxpure.devices.start import start
from jaxpure.errors import InputError
from tests.hardware import show_tpu
from tests.processes import Command, free_port


@pytest.fixture
def given(monkeypatch):
    """Sets a launcher's variables, in place of any that the tests were started with."""
    monkeypatch.setattr(cluster, "cluster", cluster.Cluster())
    for name in [name for name in os.environ if name.startswith(("SLURM_", "TPU_", "MEGASCALE_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def task(visible, on_node, on_this_node, own):
    variables = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": on_node, "SLURM_GTIDS": on_this_node}
    return {name: str(value) for name, value in (variables | {"SLURM_LOCALID": own}).items()}


LAYOUTS = {
    "--ntasks-per-node=4 --gres=gpu:4": (task("0,1,2,3", 4, "4,5,6,7", 3), "3"),
    "--ntasks-per-node=4 --gpus-per-task=1": (task("3", 4, "4,5,6,7", 3), "all"),
    "--ntasks-per-node=1 --gres=gpu:4": (task("0,1,2,3", 4, "1", 0), "all"),
    "--ntasks-per-node=2 --gpus-per-task=2": (task("2,3", 4, "2,3", 1), "all"),
    "--ntasks-per-node=2 --gres=gpu:4": (task("0,1,2,3", 4, "2,3", 1), "2,3"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_task_takes_its_own_gpus(layout, given):
    variables, expected = LAYOUTS[layout]
    given(SLURM_STEP_NUM_TASKS=8, **variables)
    assert (",".join(map(str, cluster.peers()["local_device_ids"])) or "all") == expected


def test_tasks_that_cannot_share_the_gpus_are_refused(given):
    given(SLURM_STEP_NUM_TASKS=4, **task("0", 1, "0,1,2,3", 2))
    with pytest.raises(InputError, match="4 Slurm tasks cannot share this node's 1 GPUs"):
        cluster.peers()


def join_and_tell():
    start(shared=True)
    options = jax.config.values
    print("joined", jax.process_count(), options["jax_cuda_visible_devices"], options["jax_enable_compilation_cache"])
    print(os.environ["XLA_FLAGS"], flush=True)


def test_jax_is_told_no_index_that_a_task_cannot_see():
    """By itself JAX takes SLURM_LOCALID, which would be 1 for the second task, of its one GPU."""
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": str(port := free_port()), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    steps = [step | task(own, 2, "0,1", own) | {"SLURM_PROCID": own} for own in "01"]
    for running in [Command("--help", environment=each, prepare=[join_and_tell]) for each in steps]:
        output = running.succeed()
        assert "joined 2 all False" in output
        assert "--xla_gpu_shard_autotuning=false" in output


def test_a_batch_scripts_own_shell_has_no_peers(given):
    given(SLURM_JOB_ID=1, SLURM_NTASKS=8, SLURM_PROCID=0, SLURM_LOCALID=0)
    assert cluster.peers() is None


@pytest.mark.parametrize("has_terminal", [True, False])
def test_a_command_typed_under_srun_pty_works_alone_but_a_step_started_there_does_not(has_terminal, given):
    given(SLURM_STEP_NUM_TASKS=4, SLURM_PTY_PORT=36411, SLURM_TASK_PID=1)
    terminal, other_end = pty.openpty()
    script = f"import os; os.open({os.ttyname(other_end)!r}, os.O_RDWR); " * has_terminal
    script += "from jaxpure.devices.cluster import peers; print(peers())"
    result = subprocess.run([sys.executable, "-c", script], start_new_session=True, capture_output=True, text=True)
    for descriptor in (terminal, other_end):
        os.close(descriptor)
    assert result.stdout == ("None\n" if has_terminal else "{'local_device_ids': [0]}\n"), result.stderr
    assert ("runs as a single process" in result.stderr) == has_terminal


@pytest.fixture
def on_a_tpu(given, server, tmp_path, monkeypatch):
    """The metadata service is the server on loopback."""
    show_tpu(monkeypatch, tmp_path)
    return functools.partial(given, GCE_METADATA_IP=server.url.removeprefix("http://"))


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_ID": 0, "TPU_SKIP_MDS_QUERY": 1}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": 0}, False),
        ({"TPU_WORKER_ID": 0}, False),
        ({"TPU_WORKER_HOSTNAMES": "pod-0.job,pod-1.job", "TPU_WORKER_ID": 1}, True),
        ({"TPU_WORKER_HOSTNAMES": "pod-0.job", "MEGASCALE_NUM_SLICES": 2}, True),
    ],
)
def test_a_tpu_host_joins_only_named_workers(variables, joins, on_a_tpu):
    on_a_tpu(**variables)
    assert (cluster.peers() is not None) == joins


@pytest.mark.parametrize("workers", [1, 2])
def test_a_cloud_vm_has_the_workers_that_jax_reads_from_its_metadata(workers, on_a_tpu, server):
    from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster

    on_a_tpu()
    (attributes := server.folder / "computeMetadata/v1/instance/attributes").mkdir(parents=True)
    (attributes / "worker-network-endpoints").write_text(",".join(["unknown:unknown:127.0.0.1"] * workers))
    assert len(GceTpuCluster._get_worker_list_in_slice()) == workers
    assert launchers.has_tpu_peers() == (workers > 1)
