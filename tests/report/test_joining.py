"""Several evaluations as one table."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpure
from jaxpure.errors import InputError
from jaxpure.report import evaluations
from jaxpure.report.content import content_of
from tests.report.stored import keeping, measured, stored, table_of, values
from tests.support import ROOT

FORMATS = ROOT / "tests" / "formats"
OTHER_CLASSIFIER = {"classifier": "robust.pt", "inputs": {"classifier": {"sha256": "other weights"}}}


def pairs_of(*runs):
    pairs = content_of(runs).tables.get("evaluate_paired")
    return None if pairs is None else pairs.query("scoring == 'mean'")


def blur(**sigmas):
    return {f"purifier {name}": {"method": "blur", "sigma": sigma} for name, sigma in sigmas.items()}


def test_rows_are_classifiers_with_purifiers_and_columns_are_grouped_by_threat_model():
    runs = [
        stored(measured(keeping(a=16), norm="l2", budget=0.1), name="l2"),
        stored(measured(keeping(none=5)), name="robust", **OTHER_CLASSIFIER),
        stored(measured(keeping(none=0, a=12)), name="linf"),
    ]
    table = table_of(*runs)
    assert table.spans == [("", 3), ("L∞ 0.1", 1), ("L2 0.1", 1), ("cost", 2)]
    assert values(table) == [
        ["cifar10-resnet56", "a", "100.0", "60.0", "80.0"],
        ["cifar10-resnet56", "none", "100.0", "0.0", "–"],
        ["robust.pt", "none", "100.0", "25.0", "–"],
    ]
    paper = content_of(runs).tables["evaluate_paper"].query("attack == 'worst-case'")
    assert paper.set_index(["classifier", "purifier", "norm"]).sort_index().robust[
        "cifar10-resnet56", "a"
    ].to_dict() == {"linf": 0.6, "l2": 0.8}


def test_rows_of_two_folders_get_mcnemars_test_with_one_correction_for_all_threat_models():
    runs = [
        stored(measured(keeping(a=12)), name="a"),
        stored(measured(keeping(none=5)), name="robust", **OTHER_CLASSIFIER),
        stored(measured(keeping(a=16, b=6), norm="l2"), name="l2"),
    ]
    pairs = pairs_of(*runs)
    assert pairs[["classifier", "purifier", "other_classifier", "other", "norm"]].values.tolist() == [
        ["cifar10-resnet56", "a", "robust.pt", "none", "linf"],
        ["cifar10-resnet56", "a", "cifar10-resnet56", "b", "l2"],
    ]
    exact = [stats.binomtest(0, differing).pvalue for differing in (7, 10)]
    np.testing.assert_allclose(pairs[["difference", "p", "p_holm"]].T, [[0.35, 0.5], exact, np.multiply(exact, [1, 2])])


def test_rows_that_met_different_attacks_are_compared_in_their_worst_cases():
    runs = stored(measured(keeping(a=12)), name="a"), stored(measured(keeping(b=5), attack="autoattack"), name="b")
    assert pairs_of(*runs)[["attack", "difference"]].values.tolist() == [["worst-case", 0.35]]
    assert pairs_of(runs[0], stored(measured(keeping(b=5), gradient="classifier"), name="b")) is None


@pytest.mark.parametrize(
    ("change", "inputs"),
    [
        (lambda records: records.assign(image=records.image + 10), {}),
        (lambda records: records[:10], {}),
        (lambda records: records, {"data": {"sha256": "other pixels", "channels": 3}}),
    ],
    ids=["overlapping", "fewer", "other data"],
)
def test_rows_on_other_images_are_marked_and_neither_paired_nor_ranked(change, inputs):
    runs = [
        stored(change(measured(keeping(c=20))), name="other", inputs=inputs),
        stored(measured(keeping(a=12, b=3)), name="main"),
    ]
    content = content_of(runs)
    assert [row[0] for row in content.leads[0].rows] == ["c §1", "a", "b"]
    assert any(note.startswith("§1 Measured on a different set of") for note in content.leads[0].notes)
    assert dict(content.tables["evaluate"][["purifier", "image_set"]].values) == {"c": 1, "a": 0, "b": 0}
    assert pairs_of(*runs)[["purifier", "other"]].values.tolist() == [["a", "b"]]
    assert {row for row, column in content.leads[0].bold if column == 2} == {1}
    assert "“a” has the highest robust accuracy" in content.findings[0]


def test_one_defence_on_two_sets_of_images_has_two_rows():
    records = measured(keeping(a=12))
    runs = stored(records[:10], name="first"), stored(records[10:], name="second")
    assert values(table_of(*runs)) == [["a", "100.0", "100.0"], ["a §1", "100.0", "20.0"]]


def test_a_measurement_counts_once_at_its_fullest_and_keeps_a_copys_failed_check():
    fewer = stored(measured(keeping(2, a=12))[:8], name="fewer", failed=["a"])
    fullest = stored(measured(keeping(3, a=12)), name="fullest")
    another_seed = stored(measured(keeping(3, a=8), seed=1), name="seed")
    paper = content_of([fewer, fullest, another_seed, fullest]).tables["evaluate_paper"].iloc[0]
    assert paper[["images", "seeds", "draws", "robust", "failed_checks"]].tolist() == [20, 2, 3, 0.5, "unbounded"]


def test_two_folders_that_disagree_are_refused():
    with pytest.raises(InputError, match=r"monday and tuesday disagree.* pgd \(exact\) at L∞ 0.1.* on 2 of 20 images"):
        content_of([stored(measured(keeping(a=12)), name="monday"), stored(measured(keeping(a=10)), name="tuesday")])


@pytest.mark.parametrize(
    ("columns", "settings", "headings"),
    [
        ({"iterations": 50}, {}, ["pgd (exact), 1 iterations", "pgd (exact), 50 iterations"]),
        ({"eot": 4}, {}, ["pgd (exact), EOT 1", "pgd (exact), EOT 4"]),
        ({}, {"step": 0.007}, ["pgd (exact)", "pgd (exact), step 0.007"]),
    ],
)
def test_an_attack_with_other_settings_is_another_column_and_enters_the_worst_case(columns, settings, headings):
    second = stored(measured(keeping(a=5), random=True, **columns), name="second", **settings)
    table = table_of(stored(measured(keeping(a=12), random=True)), second)
    assert (table.header[2:5], values(table)[0][2:]) == ([*headings, "worst case"], ["60.0", "25.0", "25.0"])


def test_a_target_is_a_threat_model_of_its_own():
    targeted = stored(measured(keeping(a=3), target=1), name="targeted", target=1)
    table = table_of(targeted, stored(measured(keeping(a=12))))
    assert (table.groups[2:4], values(table)[0][2:]) == (["L∞ 0.1", "L∞ 0.1, target 1"], ["60.0", "15.0"])


def test_purifiers_that_flags_set_apart_show_their_option_and_make_an_ablation():
    runs = [stored(measured(keeping(blur=count)), name=str(count), inputs=blur(blur=count / 10)) for count in (9, 5, 7)]
    content = content_of(runs)
    assert [row[0] for row in content.leads[0].rows] == ["blur:sigma=0.9", "blur:sigma=0.5", "blur:sigma=0.7"]
    (drawn,) = evaluations.figures(content.joined)
    assert drawn.name == "accuracy_by_sigma"
    assert drawn.figure.axes[1].lines[0].get_xydata().tolist() == [[0.5, 0.25], [0.7, 0.35], [0.9, 0.45]]


def test_a_model_is_identified_by_its_weights_and_takes_its_label():
    label = {"classifier": {"label": "WRN, 28: k=10", "source": "moved/net.pt"}}
    runs = [
        stored(measured(keeping(blur=12)), classifier="net.pt", inputs=blur(blur=0.5)),
        stored(measured(keeping(Ours=3), norm="l2"), name="l2", inputs=blur(Ours=0.5), labels=label),
    ]
    runs[1].description["labels"]["purifier Ours"] = {"label": "Ours", "source": "blur:sigma=0.5"}
    rows = content_of(runs).tables["evaluate_rows"]
    assert rows[["classifier", "purifier", "folders"]].values.tolist() == [["WRN, 28: k=10", "Ours", "run, l2"]]


@pytest.mark.parametrize("role", ["classifier", "purifier a"])
def test_two_models_of_one_name_are_refused_unless_their_folders_have_labels(role):
    def runs(label):
        second = stored(measured(keeping(a=3), norm="l2"), name="new", label=label, inputs={role: {"sha256": "edited"}})
        return stored(measured(keeping(a=12)), name="old"), second

    with pytest.raises(InputError, match="old and new disagree: each has a .* label the folders"):
        content_of(runs(None))
    assert [row[0].split()[-1] for row in table_of(*runs("edited")).rows] == ["(old)", "(edited)"]


def test_a_folders_warning_stays_with_its_own_rows():
    warned = stored(measured(keeping(a=12)), name="warned")
    warned.description["input_warnings"] = ["The labels may be shifted."]
    paper = content_of([warned, stored(measured(keeping(b=3)))]).tables["evaluate_paper"]
    assert dict(paper[["purifier", "warning"]].values) == {
        "a": "In the run warned: The labels may be shifted.",
        "b": "",
    }


def test_a_warning_names_its_threat_model_if_there_are_several():
    failed = stored(measured(keeping(a=12), norm="l2", budget=0.1), name="l2", failed=["a"])
    (alone,) = content_of([failed]).warnings
    assert content_of([failed, stored(measured(keeping(a=12)))]).warnings == [f"L2: {alone}"]


def test_folders_of_every_format_join_and_keep_their_accuracies():
    folders = [FORMATS / name for name in ("evaluation-1", "evaluation-2", "evaluation-3", "own-attack-2")]
    keys = ["attack", "gradient", "budget", "seed", "scoring", "images", "robust"]
    apart = pd.concat(jaxpure.load_run(folder).table("evaluate") for folder in folders).query("gradient != 'all'")
    result = jaxpure.load_run(folders)
    together = result.table("evaluate").query("gradient != 'all'")
    assert sorted(together[keys].values.tolist()) == sorted(apart[keys].values.tolist())
    # Format 1 has no probe of the classifier, so nothing shows that the last folder's unnamed function is the same.
    assert (list(together.classifier.unique()), result.folders) == (["tests.support:logits", "<classifier>"], folders)
    assert len(result.records("evaluate")) == together.query("scoring == 'mean'").images.sum()


def test_the_first_format_of_a_joined_report_opens():
    assert jaxpure.load_run(FORMATS / "report-1").folders == [FORMATS / "evaluation-1", FORMATS / "evaluation-2"]
