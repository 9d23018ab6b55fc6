"""That a short run on an accelerator keeps whatever it can measure."""

import functools
import multiprocessing
import sys

import pytest

from benchmarks import adm_step, device_parity, fast_paths, side_by_side
from benchmarks.turns import in_turns
from jaxpure.checks.settings import BenchSettings
from jaxpure.checks.workload import RANDOM_MODELS
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM, ADMConfig
from tests.checks import jobs_in_turns
from tests.support import tiny_score_file


def test_jaxpure_is_timed_alone_where_pytorch_is_refused(monkeypatch):
    def survey(function, settings):
        if settings.against:
            raise InputError("No PyTorch.")
        return "facts"

    monkeypatch.setattr(side_by_side, "isolated", survey)
    assert side_by_side.surveyed(BenchSettings(against="torch")) == (BenchSettings(), "facts")


@pytest.mark.slow
def test_no_job_is_timed_while_another_works_and_a_lost_one_costs_no_other(tmp_path):
    log = tmp_path / "log"
    jobs = [functools.partial(jobs_in_turns.noting, log, name, seconds) for name, seconds in (("a", 0), ("b", 3))]
    jobs += [jobs_in_turns.failing, jobs_in_turns.dying]
    outcomes = sorted(in_turns(jobs, compile_seconds=120))
    assert [outcome.result for outcome in outcomes] == ["a", "b", None, None]
    assert [outcome.problem for outcome in outcomes] == [None, None, "ValueError: no kernel", "the job's process died"]
    lines = log.read_text().splitlines()
    assert (sorted(lines[:2]), lines[2:]) == (["a compiled", "b compiled"], ["a works"] * 6 + ["b works"] * 6)


@pytest.mark.slow
def test_a_job_that_compiles_too_long_is_stopped(tmp_path):
    (outcome,) = in_turns([functools.partial(jobs_in_turns.noting, tmp_path / "log", "a", 600)], compile_seconds=1)
    assert (outcome.problem, multiprocessing.active_children()) == ("out of time", [])


@pytest.mark.slow
def test_parity_is_checked_without_pytorch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jaxpure.checks.recording", None)
    monkeypatch.setattr(sys, "argv", ["device_parity", "--score", str(tiny_score_file())])
    with pytest.raises(SystemExit, match="False"):
        device_parity.main()
    output = capsys.readouterr().out
    assert "No PyTorch reference" in output
    assert "input gradient" in output


@pytest.mark.slow
def test_a_path_that_fails_costs_no_other_row(monkeypatch, capsys):
    monkeypatch.setitem(fast_paths.PATHS, "cpu", {"broken": ("float8", []), "sound": ("float32", ["fused-cpu"])})
    inputs = ["--score", str(tiny_score_file()), "--data", "demo-images", "--classifier", "demo-classifier"]
    monkeypatch.setattr(sys, "argv", ["fast_paths", *inputs, "--images", "1", "--stride", "100"])
    with pytest.raises(SystemExit, match="Failed: broken$"):
        fast_paths.main()
    rows = capsys.readouterr().out.splitlines()
    assert [row.split()[:2] for row in rows] == [["plain", "float32:"], ["broken:", "not"], ["sound:", "accuracy"]]


@pytest.mark.slow
def test_a_step_of_a_small_adm_is_timed_and_its_gradient_checked(monkeypatch, capsys):
    monkeypatch.setitem(RANDOM_MODELS, "random-adm-256", lambda: ADM(ADMConfig(16, 3, (32, 64), 1, (1,), 32)))
    monkeypatch.setattr(sys, "argv", ["adm_step"])
    adm_step.main()
    output = capsys.readouterr().out
    assert "Forward and backward" in output
    assert float(output.split()[-1].rstrip(".")) < 0.01
