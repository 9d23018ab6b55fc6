"""That the benchmark runs and counts its work rightly. No test looks at how fast anything is."""

import pandas as pd
import pytest
import torch

from jaxpure.checks import bench, time_torch
from jaxpure.checks.workload import TASKS, Workload
from tests.support import tiny_score_file


@pytest.mark.parametrize("task", TASKS)
def test_pytorch_does_the_work_that_it_is_credited_with(task):
    calls = []
    workload = Workload("torch-eager", "model", task, "float32", (2,), 20)
    time_torch._task(workload, lambda x, s, z: calls.append(len(x)) or x + z, torch.rand(2, 3, 4, 4))()
    assert workload.evaluations(2) == (220 if task == "injection" else 40)
    assert sum(calls) == workload.evaluations(2) * (2 if task == "gradient" else 1)


def test_the_command_writes_its_table_and_plot(cli, tmp_path, monkeypatch):
    workloads = bench._workloads
    # Compiling PyTorch takes minutes and a C++ compiler.
    monkeypatch.setattr(bench, "_workloads", lambda *a: [w for w in workloads(*a) if w.implementation != "torch-best"])
    options = ("--tasks", "sample", "--batch", 2, "--steps", 2, "--against", "torch", "--out", tmp_path)
    result = cli("bench", "--score", tiny_score_file(), *options)
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "bench.csv").set_index("implementation")
    assert list(table.index) == ["jaxpure", "torch-eager"]
    assert {"model", "task", "precision", "batch", "evals_per_s", "compile_s", "peak_bytes"} <= set(table)
    ratio = table.evals_per_s["jaxpure"] / table.evals_per_s["torch-eager"]
    assert table.jaxpure_speedup["torch-eager"] == pytest.approx(ratio, rel=1e-5)
    assert (tmp_path / "bench.png").exists()
