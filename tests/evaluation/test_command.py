import json
import re

import numpy as np
import pandas as pd
import pytest

from jaxpure.attacks import search
from jaxpure.evaluation import job as evaluation_job
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.evaluation.warnings import find_warnings
from jaxpure.runs.folder import RunFolder
from tests import support
from tests.support import flags, shared

QUICK = {"attack": "pgd", "images": 6, "horizons": 5, "iterations": 4, "eot": 2, "draws": 2, "batch": 12}


@pytest.mark.draws
def test_several_purifiers_in_one_report(without_checks, cli, toy, tmp_path):
    names, out = ["none", "diffusion", "tests.support:noisy"], tmp_path / "résumé of runs"
    arguments = ["evaluate", *flags(toy | QUICK), "--purifier", ",".join(names), "--out", out]
    planned = cli(*arguments, "--dry-run")
    assert not out.exists()
    result = cli(*arguments)
    assert result.status == 0, result.err
    table = pd.read_csv(out / "evaluate.csv").query("scoring == 'mean'")
    assert list(table.purifier) == names
    assert (table.clean.iloc[0], table.robust.iloc[0]) == (1, 0)
    promised = int(re.search(r"up to ([\d,]+) network", planned.out)[1].replace(",", ""))
    assert promised == 6 * (4 * 2 * 2 + 2 * 2) * 5 == json.loads((out / "run.json").read_text())["evaluations"]
    assert (out / "figures/accuracy_by_iteration.png").exists()
    assert "tests.support:noisy" in (out / "report.html").read_text()
    clean = np.load(toy["data"])["images"][:6]
    kept = [np.load(path)["images"] for path in out.glob("attacked/*/*.npz")]
    assert [np.abs(images - clean).max() for images in kept] == pytest.approx([8 / 255] * 3, abs=1e-6)

    refused = cli(*arguments, "--horizons", 6)
    assert refused.status == 2
    assert "horizon was 5 and is now 6" in refused.err


def test_a_run_resumes_inside_an_attack(without_checks, toy, tmp_path, monkeypatch):
    settings, ticks, timed = parse_evaluation(toy | QUICK, {}), [], search.run_search.timed

    def counted(view, attack, count, state):
        ticks.append(int(state.iteration[0]))
        if ticks == [0, 1, 2]:
            raise KeyboardInterrupt
        return timed(view, attack, count, state)

    def execute(name):
        open_evaluation(settings, tmp_path / name).execute(lambda total: lambda done: None)
        return RunFolder(tmp_path / name).records()["evaluate"]

    whole = execute("whole")
    monkeypatch.setattr(evaluation_job, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(search.run_search, "timed", counted)
    with pytest.raises(KeyboardInterrupt):
        execute("stopped")
    pd.testing.assert_frame_equal(execute("stopped"), whole, check_exact=True)
    assert ticks == [0, 1, 2, 2, 3]


@pytest.mark.slow
@pytest.mark.optimised
def test_cifar100_end_to_end(cli, tmp_path):
    inputs = {"classifier": shared("data/cifar100_resnet56-f2eff4c8.pt"), "data": shared("data/cifar100_test_2k.npz")}
    settings = {"purifier": "none", "images": 8, "iterations": 4, "out": tmp_path / "run"}
    result = cli("evaluate", *flags(inputs | settings))
    assert result.status == 0, result.err
    assert json.loads((tmp_path / "run/run.json").read_text())["kernels"][0].startswith("fused-cpu")
    records = RunFolder(tmp_path / "run").records()["evaluate"]
    expected = np.load(shared("data/cifar100_resnet56_logits_first64.npy"))[:8].argmax(1)
    assert list(np.concatenate(list(records.clean))) == list(expected)
    assert not (np.concatenate(list(records.robust)) == records.label).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 8}, "8/255"),
        ({"horizons": 2000}, "2000"),
        ({"horizons": 0.1}, "write 100"),
        ({"purifier": "disco"}, "jaxpure train disco"),
        ({"purifier": "tests.support:absent"}, "absent"),
        ({"attack": "autoatack"}, "Did you mean 'autoattack'"),
        ({"gradient": "adjoint", "purifier": "blur"}, "applies only to diffusion chains"),
        ({"score": "demo-classifier"}, "is a classifier"),
        ({"score": support.tiny_score_file()}, "8x8 images"),
        ({"classifier": "demo-classifier"}, "8x8 images"),
        ({"horizons": ",".join(map(str, range(1, 1001))), "attack": "pgd,square"}, "the limit is 1,000"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(options, message, cli, toy, tmp_path):
    result = cli("evaluate", *flags(toy | QUICK | options), "--out", tmp_path / "run")
    lines = [line for line in result.err.splitlines() if "cannot be inferred from the checkpoint" not in line]
    assert (result.status, len(lines)) == (2, 1), result.err
    assert message in lines[0]
    assert not (tmp_path / "run").exists()


def test_an_unknown_key_of_an_evaluation_gets_the_nearest(cli, tmp_path):
    (tmp_path / "study.toml").write_bytes("[Evaluate]\r\ngradiant = 'bpda'\r\n".encode("utf-8-sig"))
    result = cli("run", tmp_path / "study.toml")
    assert result.status == 2
    assert "Did you mean 'gradient'" in result.err


@pytest.mark.slow
def test_a_folder_remembers_the_rows_that_a_later_call_does_not_name(cli, toy, tmp_path):
    def evaluate(**options):
        return cli("evaluate", *flags(toy | QUICK | options), "--out", tmp_path / "run")

    assert evaluate(purifier="none,diffusion").status == 0
    assert evaluate(purifier="none", gradient="bpda", images=2).status == 0
    table = pd.read_csv(tmp_path / "run/evaluate.csv").query("scoring == 'mean'")
    assert dict(table.query("purifier == 'none'")[["gradient", "images"]].values) == {"exact": 6, "bpda": 2, "all": 2}
    assert "horizon was 5 and is now 6" in evaluate(purifier="diffusion", horizons=6).err


@pytest.mark.parametrize(("gradient", "warns"), [("exact", True), ("classifier", False)])
def test_autoattack_on_a_random_defence_gets_its_warning(gradient, warns):
    stored = RunFolder(support.ROOT / "tests/formats/evaluation-1").records()
    records = {name: table.assign(attack="autoattack", gradient=gradient) for name, table in stored.items()}
    found = [warning.text for warning in find_warnings(records["evaluate"], summarize_evaluation(records))]
    assert any("Use autoattack-rand" in warning for warning in found) == warns
