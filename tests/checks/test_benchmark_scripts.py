"""That a short run on an accelerator keeps whatever it can measure."""

import argparse
import sys

import pytest

from benchmarks import device_parity, everything, fast_paths
from tests.support import tiny_score_file


@pytest.mark.parametrize(("statuses", "sides"), [([0], [True]), ([1], [True]), ([2, 0], [True, False])])
def test_jaxpure_is_timed_alone_where_pytorch_is_refused(statuses, sides, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(everything, "run", lambda words, log: calls.append(words) or statuses[len(calls) - 1])
    assert everything.run_stage("sample", argparse.Namespace(score="model", out=tmp_path)) == statuses[-1]
    assert ["torch" in words for words in calls] == sides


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
