import json
import re
import shutil

import jax
import pytest

from jaxpure.devices.sharding import Sharded
from jaxpure.training.update import Updates, _everywhere
from tests.processes import Command, free_port, on_two_hosts
from tests.runs.jobs import assert_same, command, finished
from tests.support import flags

PROGRAMS = {
    "study": {"_scan_segment", "chain_program", "_sweep", "attack_classifier"},
    "attack": {"run_search", "run_defence"},
    "sweep": {"run_search", "run_defence"},
    "auto": {"run_search", "run_defence"},
    "certificate": {"count_votes"},
    "pairs": {"attack_classifier"},
}


def collectives(lowered):
    """The kinds of operation by which the devices talk to each other."""
    kinds = r"\b(all-reduce|all-gather|all-to-all|collective-permute|collective-broadcast|reduce-scatter)[a-z-]*\("
    return "+".join(sorted(set(re.findall(kinds, lowered.compile().as_text())))) or "none"


def programs_in(output):
    return set(re.findall(r"program (\w+) ([\w+-]+)", output))


def inspect_programs():
    """Each program that the devices share is exported for accelerators, and searched for collectives."""
    padded, update, seen = Sharded._padded, Updates._in, set()

    def inspected(self, arguments):
        arguments, count = padded(self, arguments)
        if self not in seen:
            seen.add(self)
            jax.export.export(self.program, platforms=["tpu", "cuda"])(*arguments)
            name = getattr(self._function, "func", self._function).__name__
            print(f"\nprogram {name} {collectives(self.program.lower(*arguments))}", flush=True)
        return arguments, count

    def inspected_update(self, parts, state, batch, step):
        if not self._parts:
            lowered = self._update.func.lower(*self._update.args, state, _everywhere(batch), step, parts)
            print(f"\nprogram update {collectives(lowered)}", flush=True)
        return update(self, parts, state, batch, step)

    control = Sharded(lambda x: jax.lax.psum(x, "images"), (0,), 0)
    assert collectives(control.lower(jax.numpy.ones(8))) == "all-reduce"
    Sharded._padded, Updates._in = inspected, inspected_update


@pytest.mark.parametrize("kind", ["study", "attack"])
def test_three_devices_give_the_results_of_one(kind, toy, reference, tmp_path):
    Command(*command(kind, toy, tmp_path), "--out", tmp_path / "three", devices=3).succeed()
    assert json.loads((tmp_path / "three/run.json").read_text())["device"]["count"] == 3
    assert_same(tmp_path / "three", reference(kind))


@pytest.mark.parametrize(
    "kind",
    [
        "certificate",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("attack", "auto", "study", "sweep", "training")),
    ],
)
def test_eight_devices_and_two_hosts_give_the_results_of_one(kind, toy, reference, tmp_path):
    job = command(kind, toy, tmp_path)
    output = Command(*job, "--out", tmp_path / "eight", devices=8, prepare=[inspect_programs]).succeed()
    expected = {("update", "all-reduce")} if kind == "training" else {(name, "none") for name in PROGRAMS[kind]}
    assert programs_in(output) == expected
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


@pytest.mark.slow
def test_in_training_the_devices_share_the_batch_and_exchange_only_sums(toy, tmp_path):
    settings = {"data": toy["data"], "classifier": toy["classifier"], "width": 4, "blocks": 1, "hidden": 4}
    settings |= {"steps": 1, "batch": 16, "out": tmp_path / "out"}
    output = Command("train", "oap", *flags(settings), devices=8, prepare=[inspect_programs]).succeed()
    assert programs_in(output) == {("update", "all-reduce"), *((name, "none") for name in PROGRAMS["pairs"])}


@pytest.mark.slow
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
        (["--hosts", 2], "must be given together"),
        (["--coordinator", "node1", "--hosts", 2, "--host-index", 0], "node1:8476"),
        (["--coordinator", "127.0.0.1:1", "--hosts", 2, "--host-index", 2], "counts from 0"),
    ],
)
def test_bad_cluster_flags(arguments, message, cli):
    result = cli(*arguments, "evaluate")
    assert result.status == 2
    assert message in result.err
