"""What the settings, the tables and the findings say besides their numbers."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxpure.data.loading import load_data
from jaxpure.inputs import precision
from jaxpure.report.content import study_content
from jaxpure.runs.folder import RunFolder
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from jaxpure.study.summaries import summarize
from tests.support import flags, shared

EVALUATE = ("evaluate", "--gradient", "exact", "--iterations", 2, "--images", 6)


def remarks(output):
    """The printed settings' last column."""
    rows = (re.split(r"\s{3,}", line.strip()) for line in output.split("\nRunning on ")[0].splitlines())
    return {row[0]: row[2] if len(row) > 2 else "" for row in rows if len(row) > 1}


@pytest.fixture
def shifted(toy, tmp_path):
    """The toy's images under other labels, from a file of their own."""
    np.save(tmp_path / "labels.npy", (np.load(toy["data"])["labels"] + 1) % 3)
    return toy | {"labels": tmp_path / "labels.npy"}


@pytest.mark.slow
def test_a_warning_stays_with_its_rows(without_checks, cli, toy, tmp_path):
    command = (*EVALUATE, *flags(toy), "--purifier", "none,diffusion", "--horizons", 20, "--stride", 10, "--eot", 1)
    assert cli(*command, "--attack", "pgd,pgd-sign", "--draws", 1, "--out", tmp_path).status == 0
    table = pd.read_csv(tmp_path / "evaluate.csv", keep_default_na=False)
    assert "worst-case" in set(table.attack)
    assert list(table.warning.str.contains("stride of 10 is too long")) == list(table.purifier == "diffusion")
    assert set(table.warning[table.purifier == "none"]) == {""}
    notes = (tmp_path / "latex" / "evaluate.tex").read_text().split(r"\bottomrule")[1]
    assert "stride of 10 is too long" in notes
    assert "diffusion differs from its method's defaults: horizon 20 (default 100)" in notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"),
    [((*EVALUATE, "--purifier", "none"), "evaluate"), (("trajectory", "--horizons", 2, "--images", 6), "trajectory")],
)
def test_accuracy_near_chance_is_warned_of(command, name, cli, toy, shifted, tmp_path):
    for settings, out in ((toy, tmp_path / "right"), (shifted, tmp_path / "shifted")):
        result = cli(*command, *flags(settings), "--classes", "0,2", "--out", out)
        places = [
            result.err,
            *((out / file).read_text() for file in (f"{name}.csv", f"latex/{name}.tex", "report.html")),
        ]
        assert ["labels are in a different order" in text for text in places] == [settings is shifted] * 4
    assert set(RunFolder(tmp_path / "right").records()[name].image) == {0, 2, 3, 5, 6, 8}


@pytest.mark.slow
def test_an_evaluation_marks_unused_settings_and_departures(cli, toy, tmp_path):
    command = (*EVALUATE, *flags(toy), "--horizons", 10, "--sampler", "ddim", "--mean", 0.5, "--out", tmp_path)
    marks = remarks(cli(*command, "--purifier", "blur", "--attack", "apgd-ce", "--step", 0.01, "--eot", 3).out)
    unused = {"score", "precision", "mean", "horizons", "sampler", "step", "eot", "draws", "ensemble", "surrogate"}
    assert {name for name, mark in marks.items() if mark == "unused"} == unused
    again = cli(*command, "--purifier", "gdmp", "--attack", "apgd-ce", "--step", 0.02, "--eot", 3, "--dry-run")
    marks = remarks(again.out)
    assert (again.status, marks["step"], marks["sampler"], marks["score"]) == (0, "unused", "unused", "")
    assert (marks["horizons"], marks["eot"]) == ("* default: 36 for gdmp", "* default: 20 for apgd-ce")


def test_a_study_marks_unused_settings(toy, tmp_path):
    study = parse_study(
        toy | {"injection": {}}, {"purifier": "diffpure", "budget": 0.1, "check_images": 2, "images": 2}
    )
    unused = open_study(study, tmp_path).description.unused
    assert unused.keys() >= {"sampler", "attack.budget", "injection.check_images"}
    assert not unused.keys() & {"stride", "coupling", "injection.epsilons", "attack.norm"}


@pytest.mark.parametrize(
    ("command", "unused"),
    [("injection", {"classifier", "attack.budget"}), ("horizon", {"control_images"}), ("sensitivity", {"coupling"})],
)
def test_one_line_of_flags_serves_every_experiment(command, unused, cli, toy, tmp_path):
    common = ("--images", 2, "--horizons", 10, "--budget", 0.1, "--control-images", 1, "--coupling", "independent")
    result = cli(command, *flags(toy), *common, "--dry-run", "--out", tmp_path)
    assert result.status == 0
    assert {name for name, mark in remarks(result.out).items() if mark == "unused"} >= unused


def test_the_null_test_is_paired():
    """The images differ far more than the result does from its control."""
    rng = np.random.default_rng(0)
    control = rng.uniform(1, 9, 8)
    keys = {"image": range(8), "coupling": "independent", "horizon": 100, "q": 0.5}
    for shift, is_distinct in ((0.1, True), (0, False)):
        gaps = control + shift + rng.normal(0, 0.02, 8)
        records = {
            "injection": pd.DataFrame(keys | {"epsilon": 1.0, "gap": gaps, "ratio": gaps}),
            "injection_control": pd.DataFrame(keys | {"epsilon": 0.0, "gap": control}),
        }
        row = summarize(records)["injection_null_test"].iloc[0]
        assert row.result_low < row.control_high
        assert row.distinct == is_distinct
        interval = stats.ttest_rel(gaps, control).confidence_interval()
        assert (row.difference_low, row.difference_high) == pytest.approx(interval)


def test_differences_are_checked_against_tangents_of_their_own_precision(toy, tmp_path, monkeypatch):
    """As on an accelerator. A score that is a tenth too large stands for the coarse one."""
    monkeypatch.setattr(
        "jaxpure.inputs.opening.resolve", lambda _, work, platform: precision.resolve("auto", work, "gpu")
    )
    injection = {"method": "tangent", "check_images": 2, "epsilons": 0.1, "positions": [0.1], "horizons": 100}
    study = parse_study(toy | {"injection": injection}, {"coupling": "shared", "images": 3, "control_images": 0})
    run = open_study(study, tmp_path)
    exact = run.job.scores["float32"]
    run.job.scores["bfloat16"] = type(exact)(lambda x, s: 1.1 * exact(x, s))
    run.execute(lambda total: lambda done: None)
    records = run.folder.records()
    assert abs(summarize(records)["injection_check"].excess[0]) < 1e-3
    del records["injection_tangent_check"]
    assert summarize(records)["injection_check"].excess[0] > 0.02
    assert "injection_check" not in summarize(records, run.job.precisions)


def trajectory_content(means, data="other", **settings):
    rows = [(image, t, mean + image / 100) for image in range(3) for t, mean in means.items()]
    records = pd.DataFrame(rows, columns=["image", "t", "distance"]).assign(coupling="shared", horizon=200)
    settings = parse_study({"trajectory": {}}, settings).flat()
    description = {"settings": settings, "precision": {}, "inputs": {"data": {"sha256": data}}}
    return study_content(description, {"trajectory": records})


def test_a_trajectory_of_several_rounds_is_described():
    (finding,) = trajectory_content({400: 2, 300: 9, 200: 3, 100: 7, 0: 1}).details["trajectory_summary"]
    assert "peaks at 9.01" in finding
    assert "at level t = 300 (t counts down from 400 through all rounds, with 2 local peaks" in finding
    assert "is largest at the last step" in trajectory_content({200: 2, 100: 3, 0: 4}).details["trajectory_summary"][0]


def test_the_paper_is_shown_only_beside_its_own_settings():
    def shows_paper(**settings):
        content = trajectory_content({200: 2, 100: 3, 0: 1}, **settings)
        places = {
            "The paper reports" in content.details["trajectory_summary"][0],
            "paper" in content.displays[0].header,
        }
        (shown,) = places | {bool(content.paper.trajectory)}
        return shown

    cifar10 = load_data(str(shared("data/cifar10_test.npz"))).digest()
    assert shows_paper(data=cifar10, images=3)
    assert not shows_paper()
    for departure in ({"stride": 2}, {"sampler": "ddim"}, {"purifier": "multi-round"}, {"budget": 0.1}, {"classes": 3}):
        assert not shows_paper(data=cifar10, **departure)
