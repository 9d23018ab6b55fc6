"""Labels, ablations and lists of EOT samples."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.errors import InputError
from jaxpure.evaluation.parsing import open_purifiers, parse_evaluation
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from tests import support
from tests.evaluation import linear

pytestmark = pytest.mark.usefixtures("without_checks")


def rows(purifier, **flags):
    opened = open_purifiers(parse_evaluation({}, {"purifier": purifier, **flags}))
    return {each.named.label: each.options.values.get("sigma", each.options.values.get("horizon")) for each in opened}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            "blur:sigma=0.5, .7,1e0,none",
            {"blur:sigma=0.5": 0.5, "blur:sigma=.7": 0.7, "blur:sigma=1e0": 1, "none": None},
        ),
        ("blur:sigma=1/2,3/4", {"blur:sigma=1/2": 0.5, "blur:sigma=3/4": 0.75}),
        ("Our blur (a/b) = blur:sigma=2,None=none", {"Our blur (a/b)": 2, "None": None}),
        ("Ours=blur:sigma=1,2,3=blur:sigma=3", {"Ours:sigma=1": 1, "Ours:sigma=2": 2, "3": 3}),
        ("DiffPure=diffpure:horizon=5,9:stride=1", {"DiffPure:horizon=5": 5, "DiffPure:horizon=9": 9}),
        ([{"a, b: c=d": "blur:sigma=2"}, "none"], {"a, b: c=d": 2, "none": None}),
    ],
)
def test_labels_and_lists_of_numbers_make_rows(given, expected):
    assert rows(given) == expected


def test_two_lists_make_every_combination_and_a_label_goes_with_the_horizons():
    assert len(rows("diffusion:horizon=10,20:stride=1,2,5")) == 6
    assert rows("Ours=diffusion", horizons="5,9") == {"Ours:horizon=5": 5, "Ours:horizon=9": 9}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"purifier": "gdmp:distance=ssim,mse"}, "Unknown purifier 'mse'"),
        ({"purifier": "Ours=blur,Ours=jpeg"}, "Two purifiers have the label 'Ours'"),
        ({"purifier": "none=blur"}, "name of a built-in purifier"),
        ({"purifier": "=blur"}, "A label must be a non-empty string"),
        ({"purifier": "Ours="}, "not followed by a name or a path"),
        ({"purifier": {"Ours": 3}}, "a name, a path or a function"),
        ({"classifier": {"a": "a.pt", "b": "b.pt"}}, "a dict with one label and its model"),
        ({"purifier": "diffusion" + "".join(f":{key}=" + "1,2,3,4,5,6" for key in "abcd")}, "1,296 combinations"),
        ({"eot": "1,0"}, "eot must be from 1"),
        ({"attack": "pgd:eoot=2"}, "Did you mean 'eot'"),
    ],
)
def test_what_is_ambiguous_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        open_purifiers(parse_evaluation({}, flags))


def test_a_file_with_an_equals_sign_in_its_path_is_no_label(tmp_path):
    (path := tmp_path / "lr=0.1.pt").touch()
    for given, label in ((str(path), str(path)), (f"Net={path}", "Net")):
        classifier = parse_evaluation({}, {"classifier": given}).classifier
        assert (classifier.label, classifier.source) == (label, str(path))


def test_a_list_of_eot_samples_gives_the_results_of_separate_runs_and_attacks_a_fixed_defence_once(tmp_path):
    defences = {"noise, σ=0.3": support.noisy, "bare": None}
    settings = {"attack": "pgd", "iterations": 2, "draws": 4, "budget": 0.02}
    inputs = {"classifier": {"Linear: 5": linear.logits}, "data": (linear.X, linear.LABELS)}
    result = jaxpure.run("evaluate", tmp_path, purifier=defences, eot="1, 3", **inputs, **settings)
    paper = result.table("evaluate_paper").query("attack == 'pgd'")
    assert paper[["classifier", "purifier", "eot"]].values.tolist() == [
        ["Linear: 5", "noise, σ=0.3", 1],
        ["Linear: 5", "noise, σ=0.3", 3],
        ["Linear: 5", "bare", 1],
    ]
    alone = jaxpure.evaluate(support.noisy, linear.logits, linear.X, linear.LABELS, eot=3, **settings)
    (path,) = tmp_path.glob("attacked/*eot-3*/*.npz")
    np.testing.assert_allclose(np.load(path)["images"], *alone.attacked.values(), atol=1e-6)
    assert len(list(tmp_path.glob("attacked/*"))) == 3

    table = content_of([StoredRun.read(tmp_path)]).leads[0]
    assert table.header[2:5] == ["pgd (exact), EOT 1", "pgd (exact), EOT 3", "worst case"]
    assert len(set(table.rows[1][2:5])) == 1
    pairs = pd.read_csv(tmp_path / "evaluate_paired.csv").query("scoring == 'mean' and attack == 'pgd'")
    np.testing.assert_allclose(pairs.set_index("eot").difference[[1, 3]], paper.robust[:2] - paper.robust.iloc[2])
    assert json.loads((tmp_path / "run.json").read_text())["labels"]["classifier"]["label"] == "Linear: 5"


@pytest.mark.slow
def test_a_label_keeps_its_meaning_in_a_folder_which_takes_more_eot_samples(cli, toy, tmp_path):
    def evaluate(purifier, eot):
        sizes = ("--attack", "pgd", "--iterations", 1, "--images", 2, "--draws", 1, "--eot", eot)
        return cli("evaluate", *support.flags(toy), *sizes, "--purifier", purifier, "--out", tmp_path)

    assert evaluate("Ours=diffusion:horizon=2", "2").status == 0
    assert evaluate("Ours=diffusion:horizon=2", "1,2").status == 0
    assert list(pd.read_csv(tmp_path / "evaluate_paper.csv").query("attack == 'pgd'").eot) == [2, 1]
    assert "horizon was 2 and is now 3" in evaluate("Ours=diffusion:horizon=3", "1,2").err
