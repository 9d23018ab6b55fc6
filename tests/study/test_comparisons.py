import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.intervals import mcnemar_images
from jaxpure.report.content import study_content
from jaxpure.study.summaries import summarize


def records(clean, attacked=None, before=1.0, **settings):
    """From the margins of each image, whose signs give the classes."""
    margins = {"input_clean": before, "input_attacked": -1.0, "clean": clean}
    margins["attacked"] = clean if attacked is None else attacked
    table = pd.DataFrame({f"{name}_margin": np.float32(value) for name, value in margins.items()})
    classes = {name: (table[f"{name}_margin"] > 0).astype(int) for name in margins}
    return table.assign(image=table.index, label=1, **classes, **{"coupling": "shared", "horizon": 200} | settings)


def damaged(count, of=100, **more):
    return records(np.where(np.arange(of) < count, -1, 1), **more)


def content(data=CIFAR10_TEST, **tables):
    description = {"settings": {"preview": False}, "inputs": {"data": {"sha256": data}}, "precision": {}}
    return study_content(description, {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()})


def shown(report, name):
    return next(display for display in report.displays if display.name == name)


@pytest.mark.parametrize("experiment", ["horizon", "damping"])
def test_margins_are_compared_image_by_image_as_scipy_does(experiment):
    """The images differ far more than the settings, and their rows are in no order."""
    random = np.random.default_rng(0)
    shifts = np.array([[0, 0], [-0.3, 0.02], [-0.32, 0.4]])[..., None]
    margins = np.float32(random.normal(0, 5, 12) + shifts + random.normal(0, 0.1, (3, 2, 12))).astype(float)
    if experiment == "horizon":
        settings, results, references = [{"horizon": h} for h in (50, 100, 200)], [1, 2, 2], [0, 1, 0]
    else:
        settings = [{"alpha": a, "steps": k} for a, k in ((1.0, 0), (0.5, 20), (0.5, 40))]
        results, references = [1, 2], [0, 0]
    rows = pd.concat([records(*pair, **each) for pair, each in zip(margins, settings, strict=True)], ignore_index=True)
    tables = summarize({experiment: rows.sample(frac=1, random_state=0)})
    for side, name in enumerate(["clean_margin", "attacked_margin"]):
        ours = tables[f"{experiment}_margins_paired"].query("measure == @name")
        theirs = stats.ttest_rel(margins[results, side], margins[references, side], axis=1)
        differences = margins[results, side] - margins[references, side]
        exact = stats.permutation_test([differences], np.mean, permutation_type="samples", axis=1).pvalue
        np.testing.assert_allclose(ours.p, exact)
        np.testing.assert_allclose([ours.difference_low, ours.difference_high], theirs.confidence_interval())
        scaled = np.sort(exact) * np.arange(len(results), 0, -1)
        np.testing.assert_allclose(np.sort(ours.p_holm), np.maximum.accumulate(scaled))
        assert list(ours.survives) == list(ours.p_holm < 0.05)
        means = tables[f"{experiment}_margins"].merge(pd.DataFrame(settings).reset_index()).sort_values("index")
        intervals = stats.ttest_1samp(margins[:, side], 0, axis=1).confidence_interval()
        np.testing.assert_allclose([means[f"{name}_low"], means[f"{name}_high"]], intervals)


def test_damage_is_compared_with_the_horizon_before_on_images_that_were_right():
    before = np.where(np.arange(100) < 2, -1, 1)
    report = content(horizon=[damaged(n, before=before, horizon=h) for h, n in ((100, 4), (200, 14), (300, 17))])
    rows = report.tables["horizon_paired"].query("measure == 'damage'")
    assert rows[["previous", "horizon", "images", "discordant"]].to_numpy().tolist() == [
        [100, 200, 98, 10],
        [200, 300, 98, 3],
        [100, 300, 98, 13],
    ]
    assert list(rows.difference) == pytest.approx([10 / 98, 3 / 98, 13 / 98])
    assert list(rows.p_holm) == pytest.approx([2 * 2 / 2**10, 2 / 2**3, 3 * 2 / 2**13])
    assert "the horizon from 100 to 200 changes damage by +10.2" in report.details["horizon_paired"][0]


def test_damage_that_grows_in_steps_too_small_to_tell_is_found_between_the_ends():
    report = content(horizon=[damaged(n, 32, horizon=h) for h, n in ((100, 0), (200, 4), (300, 8), (400, 12))])
    found = report.tables["horizon_paired"].query("measure == 'damage' and survives")
    assert found[["previous", "horizon", "p_holm"]].to_numpy().tolist() == [[100, 400, pytest.approx(4 * 2 / 2**12)]]
    assert "the horizon from 100 to 400 changes damage by +37.5" in report.details["horizon_paired"][0]


def test_settings_that_agree_on_every_image_may_still_differ():
    """By as much as the share of images that could disagree unseen."""
    report = content(damping=[damaged(5, 16, alpha=a, steps=k) for a, k in ((1.0, 0), (0.5, 20))])
    unseen = stats.binomtest(0, 16).proportion_ci(method="wilson").high
    np.testing.assert_allclose(
        report.tables["damping_paired"][["difference_low", "difference_high"]], [[-unseen, unseen]] * 4
    )


@pytest.mark.parametrize(
    ("images", "finding", "detail"),
    [
        (1, r"needs at least 6 image pairs, and this run has only 1 pair", "too few images to test whether damping"),
        (6, r"The margin \([^)]*\) changed significantly in none of 2 comparisons", "does not significantly change"),
    ],
)
def test_margins_that_do_not_move_are_no_finding(images, finding, detail):
    same = np.arange(images) + 1
    report = content(damping=[records(same, alpha=a, steps=k) for a, k in ((1.0, 0), (0.5, 20))])
    rows = report.tables["damping_margins_paired"]
    assert (list(rows.difference), list(rows.p_holm)) == ([0, 0], [1, 1])
    assert re.search(finding, report.findings[0])
    assert detail in report.details["damping_margins"][0]


def test_the_finding_says_how_many_images_have_a_margin():
    runs = [records(np.arange(8) + 1, alpha=a, steps=k) for a, k in ((1.0, 0), (0.5, 20))]
    for run in runs:
        run.loc[run.image < 2, run.columns.str.endswith("margin")] = np.nan
    assert re.search(r"The margin \(.*, recorded for 6 image pairs\)", content(damping=runs).findings[0])


def test_the_images_needed_follow_the_papers_size_and_the_runs_own_share():
    before = np.where(np.arange(100) < 80, 1, -1)
    dampings = [damaged(n, alpha=a, steps=k) for n, a, k in ((0, 1.0, 0), (10, 0.5, 20), (20, 0.7, 20), (8, 0.9, 20))]
    report = content(horizon=[damaged(n, before=before, horizon=h) for h, n in ((100, 0), (200, 20))], damping=dampings)
    step = report.tables["horizon_images_needed"].set_index("measure").loc["damage"]
    assert (step.paper_difference, step.like_paper) == (pytest.approx(0.165 - 0.076), True)
    shares = [20 / 80, *stats.binomtest(20, 80).proportion_ci(method="wilson")]
    expected = [np.ceil(mcnemar_images(0.089, share) / 0.8) for share in shares]
    assert [step.needed, step.needed_low, step.needed_high] == expected
    spreads = report.tables["damping_images_needed"].groupby("measure").paper_difference.max()
    assert spreads.to_dict() == {"clean": 0.044, "attacked": 0.048, "damage": 0.051, "both": 0.034}
    assert f"would need about {step.needed:.0f} images" in report.details["horizon_images_needed"][0]
    assert f"about {mcnemar_images(0.051, 0.2)} images" in report.details["damping_images_needed"][0]
    assert len(report.findings) == 2
    assert "rough guide" not in " ".join(shown(report, "horizon_images_needed").notes)


@pytest.mark.parametrize(("data", "last"), [("another", 200), (CIFAR10_TEST, 150)])
def test_beside_other_settings_the_papers_size_is_only_a_yardstick(data, last):
    report = content(data, horizon=[damaged(0, horizon=100), damaged(20, horizon=last)])
    assert list(report.tables["horizon_images_needed"].paper_difference) == [0.081, 0.09, 0.089, 0.13]
    texts = [*report.details["horizon_images_needed"], " ".join(shown(report, "horizon_images_needed").notes)]
    assert ["only a rough guide" in text for text in texts] == [True] * 2


@pytest.mark.parametrize(
    ("images", "words", "cell"),
    [(8, "for a closer estimate", "between"), (100, "evidence against a difference of that size", "too few images")],
)
def test_no_discordant_image_gives_no_number(images, words, cell):
    report = content(horizon=[damaged(0, images, horizon=h) for h in (100, 200)])
    assert report.tables["horizon_images_needed"].needed.isna().all()
    assert words in report.details["horizon_images_needed"][0]
    assert shown(report, "horizon_images_needed").rows[0][-1].startswith(cell)


@pytest.mark.parametrize(("data", "says"), [(CIFAR10_TEST, True), ("another", False)])
def test_a_damping_that_cannot_be_told_is_followed_by_the_images_that_it_would_take(data, says):
    report = content(data, damping=[damaged(n, 20, alpha=a, steps=k) for n, a, k in ((0, 1.0, 0), (2, 0.5, 20))])
    needed = f"About {mcnemar_images(0.051, 0.1)} images would be needed to detect a difference"
    assert (f"{needed} as large as the paper reports in damage" in report.findings[0]) == says
