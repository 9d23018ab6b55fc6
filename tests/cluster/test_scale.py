import json
import re
import shutil

import jax
import pytest

from jaxpure.devices import Spread
from tests.cluster.jobs import assert_same, command, finished
from tests.processes import Command, free_port, on_two_hosts

PROGRAMS = {"study": {"_ticks", "chain_program", "_sweep", "pgd"}, "attack": {"run_search", "run_defence"}}


def collectives(lowered):
    return len(re.findall(r"all-(reduce|gather|to-all)|collective-|reduce-scatter", lowered.compile().as_text()))


def inspect_programs():
    """Each program that the devices share is exported for accelerators, and searched for collectives."""
    padded, seen = Spread._padded, set()

    def inspected(self, arguments):
        arguments, count = padded(self, arguments)
        if self not in seen:
            seen.add(self)
            jax.export.export(self.program, platforms=["tpu", "cuda"])(*arguments)
            name = getattr(self._function, "func", self._function).__name__
            print(f"\nprogram {name} {collectives(self.program.lower(*arguments))}", flush=True)
        return arguments, count

    control = Spread(lambda x: jax.lax.psum(x, "images"), (0,), 0)
    assert collectives(control.lower(jax.numpy.ones(8)))
    Spread._padded = inspected


@pytest.mark.parametrize("kind", [pytest.param("study", marks=pytest.mark.slow), "attack", "training"])
def test_eight_devices_and_two_hosts_give_the_results_of_one(kind, toy, reference, tmp_path):
    job = command(kind, toy, tmp_path)
    output = Command(*job, "--out", tmp_path / "eight", devices=8, prepare=[inspect_programs]).succeed()
    assert set(re.findall(r"program (\w+) (\d+)", output)) == {(name, "0") for name in PROGRAMS.get(kind, ())}
    for host in on_two_hosts(*job, "--out", tmp_path / "two"):
        host.succeed()
    for name, counts in (("eight", (8, 1)), ("two", (2, 2))):
        assert_same(tmp_path / name, reference(kind))
        if kind != "training":
            device = json.loads((tmp_path / name / "run.json").read_text())["device"]
            assert (device["count"], device["hosts"]) == counts

    # What eight devices began, one finishes.
    shutil.rmtree(finished(tmp_path / "eight")[-1])
    shutil.rmtree(tmp_path / "eight" / "model", ignore_errors=True)
    Command(*job, "--out", tmp_path / "eight").succeed()
    assert_same(tmp_path / "eight", reference(kind))


def test_hosts_find_each_other_under_slurm(toy, tmp_path):
    job = [*command("attack", toy, tmp_path), "--out", tmp_path / "run"]
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": str(port := free_port()), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = [Command(*job, environment=step | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]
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
