"""Ctrl-C and SIGTERM, in real processes. Most signals are sent from inside, at the very place that is under test."""

import functools
import itertools
import logging
import multiprocessing
import os
import random
import re
import signal
import threading
import time

import jax
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks import search
from jaxpure.certificates import job as certificate_job
from jaxpure.cli import models, signals, studies
from jaxpure.devices.stopping import saving_before_a_stop, stop_request
from jaxpure.storage import files
from jaxpure.training import update
from tests import support
from tests.processes import Command, on_two_hosts
from tests.runs.jobs import assert_same, command, finished
from tests.runs.test_faults import eventful, writes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_stopped(result):
    assert result.status == 1, result.output
    assert "Traceback" not in result.output
    assert result.output.splitlines()[-1] == signals.STOPPED
    assert result.output.count(signals.STOPPED) == 1


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def signalling(function, call):
    """The function, which sends SIGTERM in its call of that number and announces each later call."""
    calls = itertools.count(1)

    def wrapped(*arguments):
        if (number := next(calls)) == call:
            terminate()
        if number > call:
            print("went on", flush=True)
        return function(*arguments)

    return wrapped


def in_the_third_step():
    signals.GRACE_SECONDS = signals.SAVING_SECONDS = 600  # Only a loop that reads the flag stops in time.
    search.run_search.timed = signalling(search.run_search.timed, 3)
    update.Updates.take = signalling(update.Updates.take, 3)
    certificate_job.count_votes = signalling(certificate_job.count_votes, 3)


@pytest.mark.parametrize("kind", ["training", *map(slow, ("attack", "auto", "certificate"))])
def test_a_loop_stops_after_its_step_and_keeps_its_work(kind, toy, reference, tmp_path):
    out = tmp_path / "out"
    job = [*command(kind, toy, tmp_path), "--out", out]
    result = Command(*job, prepare=[in_the_third_step]).end()
    assert_stopped(result)
    assert result.output.count("went on") == (kind == "training")  # Training reads the flag before a step.
    if kind == "training":
        assert finished(out)[-1].name == "4"
    if kind == "attack":
        (path,) = out.glob("attacked/*/*.npz")
        assert np.load(path)["search.tick"].sum() == 3
    Command(*job).succeed()
    assert_same(out, reference(kind), exactly=True)


def in_place_of_listing(work):
    models.show_table = lambda *table: work()


def swallowing():
    try:
        terminate()
        time.sleep(0.01)
    except BaseException:
        pass


def in_a_finaliser():
    type("Finalised", (), {"__del__": lambda self: terminate() or time.sleep(0.01)})()


def failing_afterwards():
    terminate()
    raise RuntimeError("The signal broke something.")


def in_a_callback():
    def on_host(x):
        terminate()
        time.sleep(0.01)
        return x

    jax.jit(lambda x: jax.pure_callback(on_host, x, x))(1.0).block_until_ready()


def in_an_endless_device_call():
    """Python runs no handler before the call returns."""
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: jax.numpy.sin(x) + 1, x))
    endless(-1.0)
    threading.Timer(0.1, terminate).start()
    endless(1.0).block_until_ready()


def twice_while_saving():
    signals.SAVING_SECONDS = 600
    with saving_before_a_stop():
        terminate()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)


def while_saving_never_ends():
    signals.SAVING_SECONDS = 2
    with saving_before_a_stop():
        terminate()
        time.sleep(1.5 * signals.GRACE_SECONDS)
        print("still saving", flush=True)
        time.sleep(600)


@pytest.mark.parametrize(
    "work",
    [
        *(swallowing, in_a_callback, in_an_endless_device_call, twice_while_saving),
        *map(slow, (in_a_finaliser, failing_afterwards)),
    ],
)
def test_a_signal_ends_the_command_wherever_it_lands(work):
    assert_stopped(Command("list", prepare=[functools.partial(in_place_of_listing, work)]).end())


@pytest.mark.slow
def test_a_loop_that_saves_has_longer_but_not_for_ever():
    result = Command("list", prepare=[functools.partial(in_place_of_listing, while_saving_never_ends)]).end()
    assert_stopped(result)
    assert "still saving" in result.output


def while_writing(path):
    with files.atomic(path) as partial:
        partial.write_text("half")
        terminate()
        time.sleep(600)


def test_a_half_written_file_is_removed(tmp_path):
    work = functools.partial(while_writing, tmp_path / "download")
    assert_stopped(Command("list", prepare=[functools.partial(in_place_of_listing, work)]).end())
    assert list(tmp_path.iterdir()) == []


def ending_a_forked_worker():
    if not (worker := os.fork()):
        terminate()
        os._exit(0)
    print("worker ended with", os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), flush=True)


def test_a_signal_to_a_forked_worker_is_not_the_commands():
    output = Command("list", prepare=[functools.partial(in_place_of_listing, ending_a_forked_worker)]).succeed()
    assert f"worker ended with {-signal.SIGTERM}" in output


def with_a_child_process():
    multiprocessing.current_process().daemon = False
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    print("child", child.pid, flush=True)
    terminate()
    child.join()


@pytest.mark.slow
def test_a_child_process_ends_too():
    result = Command("list", prepare=[functools.partial(in_place_of_listing, with_a_child_process)]).end()
    assert_stopped(result)
    with pytest.raises(ProcessLookupError):
        os.kill(int(re.search(r"child (\d+)", result.output)[1]), 0)


def with_report():
    from jaxpure.report.build import build_report

    studies._written_report = lambda folder: print("reporting", flush=True) or build_report(folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["study", "attack", "certificate", "training"])
def test_signals_at_random_moments_change_nothing(kind, toy, reference, tmp_path):
    job, rng = [*command(kind, toy, tmp_path), "--out", tmp_path / "out"], random.Random(0)
    for number in (signal.SIGTERM, signal.SIGINT) * 2:
        running = Command(*job, prepare=[eventful, with_report])
        running.wait_for(lambda running=running: writes(running) >= 2)
        time.sleep(rng.uniform(0, 1) ** 2)
        assert_stopped(running.send(number))
    Command(*job).succeed()
    assert_same(tmp_path / "out", reference(kind), exactly=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attack", "training"])
def test_two_hosts_stop_together(kind, toy, reference, tmp_path):
    job = [*command(kind, toy, tmp_path), "--out", tmp_path / "out"]
    hosts = on_two_hosts(*job, prepare=[eventful])
    hosts[0].wait_for(lambda: writes(hosts[0]) >= 3)
    for host in hosts:
        os.kill(host.process.pid, signal.SIGTERM)
    for host in hosts:
        assert_stopped(host.end())
    Command(*job).succeed()
    assert_same(tmp_path / "out", reference(kind))


def test_the_library_leaves_the_handlers_alone():
    seen = set()

    def logits(x):
        seen.add((signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)))
        return support.logits(x)

    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    jaxpure.run("certify", dry_run=True, classifier=logits, purifier=None, data=(support.images(2), [0, 2]), batch=1)
    assert seen == {before}


def test_a_command_prints_remarks_and_puts_back_what_it_changed(cli, monkeypatch):
    log = logging.getLogger("jaxpure")
    monkeypatch.setattr(models, "show_table", lambda *table: log.info("A remark."))
    before = log.level, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), threading.active_count()
    result = cli("list")
    assert (result.status, result.err, stop_request.made) == (0, "A remark.\n", False)
    assert before == (
        log.level,
        signal.getsignal(signal.SIGINT),
        signal.getsignal(signal.SIGTERM),
        threading.active_count(),
    )
    assert signal.set_wakeup_fd(-1) == -1
