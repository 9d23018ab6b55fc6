"""The notebook, in a Jupyter kernel. The demo's small score model replaces the real one, to save minutes."""

import nbclient
import nbformat
import pandas as pd
import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_notebook_reaches_a_robust_accuracy_with_its_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/robust_accuracy.ipynb", as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = cell.source.replace('"ddpm-cifar10"', '"demo-score"')
    nbclient.execute(notebook, cwd=str(tmp_path))

    row = pd.read_csv(tmp_path / "runs/notebook/evaluate_paper.csv").iloc[0]
    assert row.attack == "auto"
    assert 0 < row.robust < row.clean
    assert "passed" in set(pd.read_csv(tmp_path / "runs/notebook/evaluate_checks.csv").result)
    shown = "".join(str(output) for cell in notebook.cells for output in cell.get("outputs", ()))
    assert f"{100 * row.robust:.1f}%" in shown
    assert "black-box" in shown
