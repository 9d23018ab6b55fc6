"""ONNX Runtime and OpenVINO in the benchmark. `./run test --slow` installs them apart from the other packages."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxpure.checks import time_runtimes
from jaxpure.checks.settings import RUNTIMES
from jaxpure.checks.workload import Workload
from jaxpure.errors import RunError
from tests import support
from tests.support import tiny_score_file


@pytest.mark.slow
def test_both_runtimes_agree_with_us_and_get_a_row(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "runtimes"))
    if not all(map(importlib.util.find_spec, (*RUNTIMES, "onnxscript"))):
        support.unavailable("needs the 'runtimes' extra")
    options = ("--tasks", "sample", "--batch", 2, "--against", "onnxruntime,openvino", "--out", tmp_path)
    result = cli("bench", "--score", tiny_score_file(), *options)
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "bench.csv")
    assert list(table.implementation) == ["jaxpure", *RUNTIMES], result.err
    assert table.score_error[1:].between(1e-9, 1e-4).all()
    assert set(RUNTIMES) <= json.loads((tmp_path / "bench.json").read_text())["versions"].keys()


@pytest.mark.parametrize("factor", [1.0, 1.001, np.nan])
def test_a_runtime_is_timed_only_if_its_score_is_ours(factor, monkeypatch):
    """The stand-in predicts the noise as x, so that its score is -x / σ."""
    states = np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)
    score = -states / np.sqrt(1 - np.exp(-0.1 * 0.5 - 9.95 * 0.5**2))
    exported = time_runtimes.Export(time_runtimes.TorchChain(None), 1.0, states, score)
    monkeypatch.setattr(time_runtimes, "isolated", lambda *call: exported)
    monkeypatch.setitem(time_runtimes._LOADERS, "openvino", lambda path, threads: lambda x, t: factor * x)
    rows = time_runtimes.measure(Workload("openvino", "model", "sample", "float32", (2,), 3), lambda work: 2.0)
    if factor == 1:
        assert [row["evals_per_s"] for row in rows] == [3]
    else:
        with pytest.raises(RunError, match="the runtime's score differs"):
            next(rows)
