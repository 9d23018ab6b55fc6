import errno
import os
import pathlib
import random
import re
import resource
import signal
import time

import jax
import pytest

from jaxpure.attacks import search
from jaxpure.errors import HOST_LOST
from jaxpure.evaluation import job as evaluation_job
from jaxpure.runs.folder import RunFolder
from jaxpure.storage import files
from jaxpure.training import update
from tests.processes import Command, on_two_hosts
from tests.runs.jobs import assert_same, command, finished

KINDS = ["training", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("study", "attack", "conversion"))]


def eventful():
    """Attacks save at every tick, and every write is announced, so that kills can be aimed at the work itself.
    So is every step of a training."""
    atomic, take, evaluation_job.SECONDS_BETWEEN_SAVES = files.atomic, update.Updates.take, 0

    def announced(path):
        print("writing", path.name, flush=True)
        return atomic(path)

    def announced_step(self, batch, step):
        print("taking step", step, flush=True)
        return take(self, batch, step)

    files.atomic, update.Updates.take = announced, announced_step


def writes(running):
    return running.log.read_text().count("writing")


class FinishedWork:
    """What a folder holds now: finished chunks and models with the times of their writing, and a training's step."""

    def __init__(self, out):
        patterns = ("records/[0-9]*/chunk.json", "model.json", "model/model.json")
        self.written = {path: path.stat().st_mtime_ns for pattern in patterns for path in out.glob(pattern)}
        self.step = max((int(path.name) for path in out.glob("checkpoints/*") if path.name.isdigit()), default=0)

    def __bool__(self):
        return bool(self.written or self.step)

    def assert_not_redone(self, out, output):
        assert self.written.items() <= FinishedWork(out).written.items()
        steps = [int(step) for step in re.findall(r"taking step (\d+)", output)]
        assert steps == list(range(self.step + 1, self.step + 1 + len(steps)))


@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["training", "study", "attack", pytest.param("conversion", marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_nothing(kind, times, toy, reference, tmp_path):
    """Each kill comes a random time after a random write has begun, but the last as soon as some work is finished.
    A run that got through is compared, and the next one starts anew."""
    job, rng, kills, lap = command(kind, toy, tmp_path), random.Random(0), 0, 0
    while kills < times:
        out, count = tmp_path / f"out{lap}", rng.randint(1, 2 if kind == "conversion" else 4)
        before, running = FinishedWork(out), Command(*job, "--out", out, prepare=[eventful])
        running.wait_for(lambda running=running, count=count: writes(running) >= count)
        time.sleep(rng.uniform(0, 0.15) * rng.random())
        result = running.send()
        before.assert_not_redone(out, result.output)
        if result.status == -signal.SIGKILL:
            kills += 1
        else:
            assert result.status == 0, result.output
            assert_same(out, reference(kind), exactly=True)
            lap += 1
    Command(*job, "--out", out).wait_for(lambda: FinishedWork(out)).send()
    before = FinishedWork(out)
    assert before
    before.assert_not_redone(out, Command(*job, "--out", out, prepare=[eventful]).succeed())
    assert_same(out, reference(kind), exactly=True)


def small_disk():
    """The kernel refuses to let any file grow beyond 2 kB, also those that Orbax writes from C++."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    from jaxpure.cli import console, studies

    studies.show_table = console.show_table = lambda *table: None  # The log is a file too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_fails_is_named_and_spoils_nothing(kind, toy, reference, tmp_path):
    job = [*command(kind, toy, tmp_path), "--out", tmp_path / "out"]
    result = Command(*job, prepare=[small_disk]).end()
    assert result.status == 1, result.output
    assert "Traceback" not in result.output
    assert "The work that was finished is saved" in result.output.splitlines()[-1]
    Command(*job).succeed()
    assert_same(tmp_path / "out", reference(kind), exactly=True)


def test_a_full_disk_keeps_the_finished_chunks(cli, toy, tmp_path, monkeypatch):
    replace, out = pathlib.Path.replace, tmp_path / "out"

    def full(self, target):
        if len(finished(out)) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(self, target)

    monkeypatch.setattr(pathlib.Path, "replace", full)
    result = cli(*command("study", toy, tmp_path), "--out", out)
    assert result.status == 1
    assert "No space left on device" in result.err.splitlines()[-1]
    assert RunFolder(out).records()
    assert not list(out.rglob(".partial-*"))


@pytest.mark.parametrize("kind", [pytest.param("study", marks=pytest.mark.slow), "attack"])
def test_damage_is_named_and_redone(kind, toy, reference, tmp_path):
    out = reference(kind, copy_to=tmp_path / "out")
    victims = [next(finished(out)[0].glob("*.parquet")), *out.glob("attacked/*/*.npz")]
    for path in victims:
        path.write_bytes(path.read_bytes()[:100])
    output = Command(*command(kind, toy, tmp_path), "--out", out).succeed()
    assert f"{victims[0].parent} is damaged" in output
    assert ("its images will be attacked again" in output) == (kind == "attack")
    assert_same(out, reference(kind), exactly=True)


@pytest.mark.parametrize("kind", ["attack", "training"])
def test_a_second_process_is_turned_away(kind, cli, toy, tmp_path):
    with files.exclusive(tmp_path / "out"):
        result = cli(*command(kind, toy, tmp_path), "--out", tmp_path / "out")
    assert result.status == 2
    assert "Another process is writing" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lost"), [("training", 1), ("attack", 0), ("attack", 1), ("training", 0)])
def test_a_lost_host_is_named_and_one_host_finishes(kind, lost, toy, reference, tmp_path):
    job = [*command(kind, toy, tmp_path), "--out", tmp_path / "out"]
    hosts = on_two_hosts(*job, prepare=[eventful])
    hosts[0].wait_for(lambda: writes(hosts[0]) >= 3)
    assert hosts[lost].send().status == -signal.SIGKILL
    assert hosts[1 - lost].end().status != 0
    hosts[1 - lost].wait_until_logged(HOST_LOST)
    Command(*job).succeed()
    assert_same(tmp_path / "out", reference(kind))


def exhausted():
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def small_device():
    timed, placed = search.run_search.timed, update.Updates._in

    def attack(view, attack, ticks, state):
        return exhausted() if len(state.clean) * attack.draws.group > 1 else timed(view, attack, ticks, state)

    def train(self, parts, *rest):
        program = self._update
        self._update = program if parts >= 3 else lambda *_: exhausted()
        try:
            return placed(self, parts, *rest)
        finally:
            self._update = program

    search.run_search.timed, update.Updates._in = attack, train


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "message"), [("attack", "--batch 1"), ("training", "4 images of a batch at a time")])
def test_running_out_of_memory_lowers_the_batch(kind, message, toy, reference, tmp_path):
    output = Command(*command(kind, toy, tmp_path), "--out", tmp_path / "out", prepare=[small_device]).succeed()
    assert f"continuing with {message}" in output
    assert_same(tmp_path / "out", reference(kind))
