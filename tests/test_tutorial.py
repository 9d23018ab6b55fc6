"""docs/tutorial.md, as it is written, on stand-ins for the data and the score."""

import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import jaxpure
from tests.support import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
PURIFIER, NOTEBOOK = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TRAINING, EVALUATION = (
    shlex.split(text.replace("\\\n", "")) for text in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
)


def test_the_page_shows_the_whole_purifier_of_twenty_lines():
    assert (ROOT / "examples" / "guided.py").read_text(encoding="utf-8") == PURIFIER
    assert len(PURIFIER.splitlines()) <= 20


@pytest.mark.draws
@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["short", "in full"])
def test_the_commands_give_the_table_and_the_figures(in_full, cli, tmp_path, monkeypatch):
    """The short form attacks the classifier alone, and so compiles a few programs in place of dozens."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", *jaxpure.load_data("demo-images"))
    monkeypatch.setattr(sys, "argv", [TRAINING[1], "data.npz", "10"])
    runpy.run_path(TRAINING[1], run_name="__main__")

    small = ["--data", "data.npz", "--score", "tests.support:score", "--images", 2, "--batch", 2, "--stride", 25]
    small += ["--sampler", "posterior", "--iterations", 4, "--eot", 1, "--draws", 1]
    result = cli(
        *(word if in_full else word.replace("staged,", "").replace("strided", "classifier") for word in EVALUATION[1:]),
        *small,
    )
    assert result.status == 0, result.err
    out = tmp_path / "runs" / "tutorial"
    promised = re.findall(r"^\| `([\w/.]+)` \|", PAGE, re.MULTILINE)
    assert (len(promised), [name for name in promised if not (out / name).is_file()]) == (7, [])
    rows = [
        f"{name}:horizon={horizon}" for name in ("examples/guided.py:make", "diffpure", "gdmp") for horizon in (50, 100)
    ]
    assert list(pd.read_csv(out / "evaluate_paper.csv").purifier.unique()) == rows
    assert len(pd.read_csv(out / "evaluate_paired.csv").query("attack == 'pgd' and scoring == 'mean'")) == 2 * 15
    notebook = {}
    exec(NOTEBOOK, notebook)
    assert len(notebook["result"].table("evaluate_paper").query("attack == 'worst-case'")) == 2 * len(rows)
