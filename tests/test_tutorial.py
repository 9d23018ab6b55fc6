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
TRAINING, EVALUATION, ADVERSARIAL_TRAINING, MAIN_TABLE = (
    shlex.split(line)
    for text in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    for line in text.replace("\\\n", "").splitlines()
)
SMALL = ["--data", "data.npz", "--score", "tests.support:score", "--images", 2, "--batch", 2, "--stride", 25]
SMALL += ["--sampler", "posterior", "--iterations", 4, "--eot", 1, "--draws", 1]


@pytest.fixture
def train(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", *jaxpure.load_data("demo-images"))

    def run(command):
        monkeypatch.setattr(sys, "argv", [command[1], "data.npz", "10", *command[4:]])
        runpy.run_path(command[1], run_name="__main__")

    return run


def test_the_page_shows_the_whole_purifier_of_twenty_lines():
    assert (ROOT / "examples" / "guided.py").read_text(encoding="utf-8") == PURIFIER
    assert len(PURIFIER.splitlines()) <= 20
    assert (ROOT / "examples" / "table.toml").read_text(encoding="utf-8") in PAGE


@pytest.mark.draws
@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["short", "in full"])
def test_the_commands_give_the_table_and_the_figures(in_full, cli, train, tmp_path):
    """The short form attacks the classifier alone, and so compiles a few programs in place of dozens."""
    train(TRAINING)
    result = cli(
        *(word if in_full else word.replace("staged,", "").replace("strided", "classifier") for word in EVALUATION[1:]),
        *SMALL,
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


@pytest.mark.slow
def test_one_study_file_gives_two_classifiers_two_norms_and_an_ablation(without_checks, cli, train, tmp_path):
    train(TRAINING)
    train(ADVERSARIAL_TRAINING)
    result = cli(*MAIN_TABLE[1:], *SMALL, "--gradient", "bpda")
    assert result.status == 0, result.err
    table = pd.read_csv("runs/table/evaluate_paper.csv").query("attack == 'pgd'")
    ablation = [f"Ours:strength={value}" for value in (0, 0.02, 0.08)]
    rows = {"Standard": ["none", *ablation], "Adversarially trained": ["none", "Ours"]}
    assert table[["norm", "classifier", "purifier"]].values.tolist() == [
        [norm, classifier, purifier] for norm in ("linf", "l2") for classifier in rows for purifier in rows[classifier]
    ]
    assert {path.stem for path in tmp_path.glob("runs/table/figures/*strength*.pdf")} == {
        "accuracy_by_strength",
        "accuracy_by_strength_l2",
    }
