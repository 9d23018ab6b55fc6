"""What a command shows while it works. The clocks here are the tests' own."""

import io
import re
import sys
import threading

import jax
import numpy as np
import pytest
from rich.console import Console

from jaxpure.activity import activity, doing
from jaxpure.cli import silence, studies
from jaxpure.cli.silence import Announcer, breaking_silences
from jaxpure.devices.compiling import follow_compilations
from jaxpure.evaluation.checks import Checker
from jaxpure.runs import progress
from jaxpure.runs.progress import Meter
from tests.support import flags


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Clock:
    """Lets an announcer look once in each of the seconds that pass."""

    def __init__(self, stream):
        self.now = 0
        self.announcer = Announcer(stream, lambda: self.now)

    def passes(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.announcer.break_silence()


def test_a_log_is_told_of_each_silence_of_five_seconds():
    clock = Clock(log := io.StringIO())
    with doing("Loading"):
        clock.passes(4)
        clock.announcer.write(log, "half a line")
        clock.passes(10)
    with doing("Scoring"):
        clock.passes(5)
    assert log.getvalue() == "half a line\n[0:00:09] Loading\n[0:00:14] Loading\n[0:00:19] Scoring\n"


def test_a_long_step_does_not_flood_a_log_and_a_new_one_is_still_told_at_once():
    clock = Clock(log := io.StringIO())
    with doing("Training"):
        clock.passes(600)
        assert log.getvalue().count("\n") == 120
        clock.passes(3 * 3600 - 600)
        before = log.getvalue().count("\n")
        clock.passes(3600)
        assert log.getvalue().count("\n") - before == 60
    with doing("Saving"):
        clock.passes(5)
    assert log.getvalue().endswith("Saving\n")


def test_a_terminal_has_one_line_which_other_output_replaces():
    clock = Clock(terminal := Terminal())
    with doing("Loading"):
        clock.passes(6)
    clock.announcer.write(terminal, "Settings\n")
    assert terminal.getvalue().split("\r\x1b[K") == ["", "[0:00:05] Loading", "[0:00:06] Loading", "Settings\n"]


def test_the_thread_speaks_while_the_command_is_blocked(monkeypatch):
    said = threading.Event()

    class Log(io.StringIO):
        def flush(self):
            said.set()

    monkeypatch.setattr(sys, "stderr", log := Log())
    monkeypatch.setattr(silence, "QUIET_SECONDS", 0)
    with doing("Waiting"), breaking_silences():
        assert said.wait(60)
    assert re.match(r"\[[\d:]+\] Waiting\n", log.getvalue())
    assert sys.stderr is log


def test_a_step_is_said_to_compile_while_jax_does_even_after_a_failed_trace():
    follow_compilations()
    seen = []

    def traced(x):
        seen.append(str(activity))
        return x.reshape(2)

    with doing("Running the attack", compiles="the attack"):
        with pytest.raises(TypeError):
            jax.jit(traced)(np.ones(3))
        seen.append(str(activity))
    assert seen == ["Compiling the attack", "Running the attack"]


def test_the_bar_reads_complete_only_when_it_is_finished():
    shown = Meter(Console(file=io.StringIO(), force_terminal=True), "calls")

    def drawn():
        console = Console(file=io.StringIO(), width=100)
        console.print(shown._drawn())
        return console.file.getvalue()

    with doing("Writing the report"):
        shown.begin(880)(879)
        assert "879/880 calls" in drawn()
        shown(1)
        assert "880" not in drawn()
        assert "Writing the report" in drawn()
    shown.finish()
    shown.close()
    assert "880/880 calls" in drawn()


def test_the_time_left_leaves_out_compiling(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    shown = Meter(Console(file=io.StringIO()), "calls").begin(100)
    shown(10)
    now[0] = 25
    monkeypatch.setattr(activity, "compiled_for", activity.compiled_for + 20)
    shown(10)
    assert activity.count == "20/100 calls, 2.0/s, 0:00:40 left"
    shown.close()


def test_an_evaluation_counts_its_checks_and_is_complete_only_after_its_report(cli, toy, tmp_path, monkeypatch):
    counts, records = [], Checker.records

    def counting(checker, before):
        counts.append(activity.count)
        found = records(checker, before)
        counts.append(activity.count)
        return found

    monkeypatch.setattr(Checker, "records", counting)
    monkeypatch.setattr("jaxpure.evaluation.checks.applicable_checks", lambda *_, **__: ["gradient"])
    monkeypatch.setattr(studies, "_written_report", lambda folder: print("reporting", file=sys.stderr))
    monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
    options = {"purifier": "none", "attack": "pgd", "iterations": 1, "images": 2, "budget": 1e-3, "out": tmp_path / "a"}
    result = cli("evaluate", *flags(toy | options))
    before, after = (int(count.partition("/")[0]) for count in counts)
    assert 6 == before < after
    assert result.err.endswith("reporting\n6,006/6,006 network calls\n")
    assert result.err.count("6,006/") == 1
