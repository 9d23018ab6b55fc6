import json
import shutil

import pytest

from tests.cluster.jobs import assert_same, command
from tests.processes import Command, free_port, on_two_hosts


def finished(out):
    return sorted(out.glob("records/[0-9]*")) or sorted(out.glob("checkpoints/*[0-9]"), key=lambda p: int(p.name))


@pytest.mark.parametrize("kind", ["study", "attack", "training"])
def test_eight_devices_and_two_hosts_give_the_results_of_one(kind, toy, tmp_path):
    job = command(kind, toy, tmp_path)
    Command(tmp_path, *job, "--out", tmp_path / "one").succeed()
    Command(tmp_path, *job, "--out", tmp_path / "eight", devices=8).succeed()
    for host in on_two_hosts(tmp_path, *job, "--out", tmp_path / "two"):
        host.succeed()
    for name, counts in (("eight", (8, 1)), ("two", (2, 2))):
        assert_same(tmp_path / name, tmp_path / "one")
        if kind != "training":
            device = json.loads((tmp_path / name / "run.json").read_text())["device"]
            assert (device["count"], device["hosts"]) == counts

    # What eight devices began, one finishes.
    shutil.rmtree(finished(tmp_path / "eight")[-1])
    shutil.rmtree(tmp_path / "eight" / "model", ignore_errors=True)
    Command(tmp_path, *job, "--out", tmp_path / "eight").succeed()
    assert_same(tmp_path / "eight", tmp_path / "one")


def test_hosts_find_each_other_under_slurm(toy, tmp_path):
    job = [*command("attack", toy, tmp_path), "--out", tmp_path / "run"]
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": str(port := free_port()), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = [Command(tmp_path, *job, environment=step | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]
    assert ["Settings" in task.succeed() for task in tasks] == [True, False]
    assert json.loads((tmp_path / "run/run.json").read_text())["device"]["hosts"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hosts", 2], "go together"),
        (["--coordinator", "node1", "--hosts", 2, "--host-index", 0], "node1:8476"),
        (["--coordinator", "127.0.0.1:1", "--hosts", 2, "--host-index", 2], "counts from 0"),
    ],
)
def test_bad_cluster_flags(arguments, message, cli):
    result = cli(*arguments, "evaluate")
    assert result.status == 2
    assert message in result.err
