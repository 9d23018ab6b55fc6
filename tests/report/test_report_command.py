"""`jaxpure report` on several folders, and a study file with several [[evaluate]] tables."""

import html
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxpure
from tests import support
from tests.evaluation import linear

FORMATS = support.ROOT / "tests" / "formats"
LABEL = r"<b>Ours</b>, k=3: 5% \cite{x} & more"
STUDY = f"""
data = "data.npz"
attack = "pgd"
iterations = 8
images = 16
classifier = "Five=tests.evaluation.linear:logits"
purifier = ["none", {{ '{LABEL}' = "tests.evaluation.linear:mirrored_and_rounded" }}]

[[evaluate]]
budget = 0.02

[[evaluate]]
name = "l2"
norm = "l2"
"""


def test_a_study_of_several_tables_gives_the_closed_forms_in_one_report(without_checks, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", images=linear.X, labels=linear.LABELS)
    (tmp_path / "table.toml").write_text(STUDY)
    assert "Still to run" in cli("run", "table.toml", "--out", "out", "--dry-run").out
    assert not (tmp_path / "out").exists()
    result = cli("run", "table.toml", "--out", "out")
    assert result.status == 0, result.err
    paper = pd.read_csv("out/evaluate_paper.csv").query("attack == 'pgd'")
    assert paper[["classifier", "purifier", "norm", "iterations"]].values.tolist() == [
        ["Five", name, norm, 8] for norm in ("linf", "l2") for name in ("none", LABEL)
    ]
    for norm, budget in (("linf", 0.02), ("l2", 0.5)):  # PGD on five classes may miss the nearest.
        optimum = (linear.distances(linear.X, norm)[1] > budget).mean()
        assert optimum <= paper.query("purifier == 'none' and norm == @norm").robust.item() <= optimum + 1 / 16
    page = (tmp_path / "out/report.html").read_text()
    assert (html.escape(LABEL) in page, "<b>" in page) == (True, False)

    shutil.move("out", "moved")
    assert [path.name for path in jaxpure.load_run("moved").folders] == ["evaluate-1", "l2"]
    assert cli("report", "moved").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("moved/evaluate_paper.csv").query("attack == 'pgd'"), paper)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("purifier = 'blurr'", "In the [[evaluate]] table evaluate-2: Unknown purifier 'blurr'"),
        ("norm = 'l3'", "In the [[evaluate]] table evaluate-2: Unknown norm"),
        ("data = 'absent.npz'", "In the [[evaluate]] table evaluate-2: absent.npz is not a file"),
        ("name = '../up'", "is used as a folder name"),
        ("name = 'Evaluate-1'", "is already used by another [[evaluate]] table"),
        ("name = 'latex'", "folder of the report"),
    ],
)
def test_a_mistake_in_a_later_table_is_refused_before_any_work(second, message, cli, toy, tmp_path):
    (tmp_path / "table.toml").write_text(f"data = '{toy['data']}'\n[[evaluate]]\n[[evaluate]]\n{second}")
    result = cli("run", tmp_path / "table.toml", "--images", 2, "--out", tmp_path / "out")
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False), result.err


def test_a_later_report_removes_only_its_own_stale_files(cli, tmp_path):
    folders = [FORMATS / "evaluation-2", FORMATS / "own-attack-2"]
    assert cli("report", *folders, FORMATS / "evaluation-3", "--out", tmp_path).status == 0
    (tmp_path / "mine.csv").touch()
    before = set(json.loads((tmp_path / "report.json").read_text())["files"])
    assert cli("report", folders[1], "--out", tmp_path).status == 0
    stale = before - set(json.loads((tmp_path / "report.json").read_text())["files"])
    assert "latex/evaluate_rows.tex" in stale
    assert [name for name in [*stale, "mine.csv"] if (tmp_path / name).exists()] == ["mine.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluation-1", "evaluation-2"], "Give one with --out"),
        (["evaluation-1", "absent", "--out", "new"], "There is no folder absent"),
        (["evaluation-1", "run-1", "--out", "new"], "only evaluations can be joined"),
        (["evaluation-1", "evaluation-2", "--out", "evaluation-2"], "is a run folder"),
        (["evaluation-1", "evaluation-2", "--out", "run-1/run.json"], "is a file"),
    ],
)
def test_folders_that_cannot_be_joined(arguments, message, cli, tmp_path, monkeypatch):
    for name in ("evaluation-1", "evaluation-2", "run-1"):
        shutil.copytree(FORMATS / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    result = cli("report", *arguments)
    assert (result.status, message in result.err, set(tmp_path.rglob("*"))) == (2, True, before), result.err
