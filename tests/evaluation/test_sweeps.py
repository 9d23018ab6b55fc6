"""Lists of budgets and seeds, and purifiers compared in pairs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpure
from jaxpure.attacks import search
from jaxpure.evaluation.summaries import summarize_evaluation
from tests import support

pytestmark = pytest.mark.usefixtures("without_checks")
MARGINS = np.float32([0.01, 0.03, 0.05, 0.07])
X = 0.5 + MARGINS[:, None, None, None] * np.float32([1, 0, 0]) * np.ones((4, 8, 8, 3), np.float32)
BUDGETS = (0.01, 0.02, 0.03)
"""Each breaks one more image: those whose margin is below twice the budget."""


@pytest.fixture
def attacked_images(monkeypatch):
    """How many images each search starts on."""
    counts, timed = [], search.run_search.timed

    def counted(view, attack, count, state):
        if not state.iteration.any():
            counts.append(len(np.unique(np.asarray(state.key_data), axis=0)))
        return timed(view, attack, count, state)

    monkeypatch.setattr(search.run_search, "timed", counted)
    return counts


def evaluate(purifier=None, **options):
    return jaxpure.evaluate(purifier, support.logits, X, [0] * 4, **{"attack": "pgd", "iterations": 4} | options)


def test_a_broken_image_is_carried_to_the_larger_budgets(attacked_images):
    result = evaluate(budget=BUDGETS[::-1])
    assert result.table.query("scoring == 'mean'")[["budget", "robust"]].values.tolist() == [
        [0.01, 0.75],
        [0.02, 0.5],
        [0.03, 0.25],
    ]
    assert sum(attacked_images) == 4 + 3 + 2
    distances = abs(result.attacked["none", "pgd", "exact", 0.03, 0] - X).max((1, 2, 3))
    np.testing.assert_allclose(distances, [0.01, 0.02, 0.03, 0.03], atol=1e-6)
    assert list(evaluate(budget=[0.01]).attacked) == [("none", "pgd", "exact")]


@pytest.mark.slow
def test_an_image_that_is_right_on_one_selection_draw_is_attacked_again():
    def mostly_wrong(keys, x):
        return np.float32([1, 0, 0]) * (support.noisy(keys, 0 * x + 0.5)[:, :1, :1, :1] > 0.7) + x[..., ::-1] / 2

    result = evaluate(mostly_wrong, budget=BUDGETS[:2], eot=8, draws=60)
    assert result.table.robust[0] < 0.3
    np.testing.assert_allclose(
        abs(result.attacked["purifier", "pgd", "exact", 0.02, 0] - X).max((1, 2, 3)), 0.02, atol=1e-6
    )


def test_an_attack_on_the_classifier_alone_takes_each_whole_budget():
    result = evaluate(lambda keys, x: x, gradient="classifier", budget=BUDGETS)
    np.testing.assert_allclose(
        abs(result.attacked["purifier", "pgd", "classifier", 0.03, 0] - X).max((1, 2, 3)), 0.03, atol=1e-6
    )


@pytest.mark.slow
def test_each_seed_gives_what_it_gives_alone():
    options = {"attack": "apgd-ce", "budget": 0.01, "eot": 2, "draws": 20}
    both, alone = evaluate(support.noisy, seed="0, 5", **options), evaluate(support.noisy, seed=5, **options)
    for name in ("table", "curve"):
        pd.testing.assert_frame_equal(
            getattr(both, name).query("seed == 5").reset_index(drop=True), getattr(alone, name)
        )
    assert both.table.robust[0] != both.table.robust[3]
    np.testing.assert_array_equal(both.attacked["purifier", "apgd-ce", "exact", 0.01, 5], *alone.attacked.values())


@pytest.mark.slow
def test_a_folder_takes_more_budgets_seeds_and_images(tmp_path, attacked_images):
    def run(out, **options):
        settings = {"purifier": "none", "classifier": support.logits, "data": (X, [0] * 4), "iterations": 4}
        return jaxpure.run("evaluate", tmp_path / out, attack="pgd", **settings, **options)

    run("grown", budget=0.01, images=3)
    run("grown", budget="0.01, 1 / 50")
    grown = run("grown", budget=BUDGETS, seed=[0, 1])
    assert sum(attacked_images) == 2 * (4 + 3 + 2)
    whole = run("whole", budget=BUDGETS, seed=[0, 1])
    for name in ("evaluate", "evaluate_paper"):
        pd.testing.assert_frame_equal(grown.table(name), whole.table(name))
    assert (whole.records("evaluate").broken_by == "carried").sum() == 2 * (1 + 2)


def records_of(right, **columns):
    """`right` has, by purifier, whether each image is right on each draw."""
    rows = [
        {"purifier": name, "image": image, "clean": 0 * draws, "robust": 1 - draws, "draws": len(draws)}
        for name, by_image in right.items()
        for image, draws in enumerate(1 * by_image)
    ]
    shared = {"attack": "pgd", "gradient": "exact", "norm": "linf", "budget": 0.1, "seed": 0, "iterations": 1, "eot": 1}
    shared |= {"clean_ensemble": np.nan, "robust_ensemble": np.nan, "projected": False, "stride_warning": ""}
    return pd.DataFrame(rows).assign(label=0, broken_by="", **shared | {"random": False} | columns)


def summarized(*records):
    records = pd.concat(records, ignore_index=True)
    cost = records[["purifier", "attack", "gradient", "budget", "seed"]].assign(
        images=1, attack_seconds=1, defence_seconds=1
    )
    return summarize_evaluation({"evaluate": records, "evaluate_cost": cost})


def test_every_two_purifiers_are_compared_once_on_the_images_that_both_have():
    rng = np.random.default_rng(0)
    right = {
        name: rng.random((count, 4)) < share for name, count, share in (("a", 40, 0.8), ("b", 40, 0.5), ("c", 30, 0.7))
    }
    paired = summarized(records_of(right))["evaluate_paired"]
    mean, worst = (paired[paired.scoring == scoring] for scoring in ("mean", "worst"))
    assert mean[["purifier", "other", "images"]].values.tolist() == [["a", "b", 40], ["a", "c", 30], ["b", "c", 30]]

    test, row = stats.ttest_rel(right["b"][:30].mean(1), right["c"].mean(1)), mean.iloc[2]
    assert row.difference == pytest.approx(right["b"][:30].mean() - right["c"].mean())
    unseen = stats.binomtest(0, 30).proportion_ci(method="wilson").high
    limits = [*test.confidence_interval(), *((1 - unseen) * row.difference + unseen * end for end in (-1, 1))]
    assert (row.difference_low, row.difference_high) == pytest.approx((min(limits), max(limits)))
    differences = right["b"][:30].mean(1) - right["c"].mean(1)
    flips = stats.permutation_test([differences], np.mean, permutation_type="samples", n_resamples=99_999, rng=1)
    assert row.p == pytest.approx(flips.pvalue, abs=4 * (flips.pvalue / 16_384) ** 0.5)
    a, b = right["a"].all(1), right["b"].all(1)
    assert worst.p.iloc[0] == pytest.approx(2 * stats.binom.cdf((b & ~a).sum(), (a != b).sum(), 0.5))
    smallest, middle, largest = sorted(mean.p)
    assert sorted(mean.p_holm) == pytest.approx(np.maximum.accumulate([3 * smallest, 2 * middle, largest]))


def test_eight_images_give_no_smaller_p_than_their_sign_flips_allow():
    right = {"a": np.ones((8, 4), bool), "b": np.arange(4) < np.arange(8)[:, None] % 3}
    assert summarized(records_of(right))["evaluate_paired"].query("scoring == 'mean'").p.item() == 2 / 2**8


def test_seeds_are_not_taken_for_more_images():
    right = {"a": np.ones((4, 1), bool), "b": np.zeros((4, 1), bool)}
    other = right | {"b": np.arange(4)[:, None] < 0}
    paired = summarized(*(records_of(each, seed=seed) for seed, each in enumerate((right, other, right))))[
        "evaluate_paired"
    ]
    assert paired.iloc[0][["images", "seeds", "difference", "p"]].tolist() == [4, 3, 1, 2 / 2**4]


def test_the_paper_table_has_the_mean_and_the_spread_over_seeds_of_each_images_worst_case():
    first, second = ({"a": np.isin(np.arange(4), kept)[:, None]} for kept in ([0, 1, 2], [1, 2, 3]))
    attacks = [
        records_of(first),
        records_of(second, attack="square"),
        records_of(first, seed=1),
        records_of(first, attack="square", seed=1),
    ]
    table = summarized(*attacks)["evaluate_paper"].set_index("attack")
    assert table.robust.to_dict() == {"pgd": 0.75, "square": 0.75, "worst-case": 0.625}
    assert table.robust_sd["worst-case"] == pytest.approx(np.std([0.5, 0.75], ddof=1))


def test_purifiers_that_agree_on_every_image_may_still_differ():
    paired = summarized(records_of(dict.fromkeys("ab", np.ones((8, 4), bool))))["evaluate_paired"]
    unseen = stats.binomtest(0, 8).proportion_ci(method="wilson").high
    np.testing.assert_allclose(paired[["difference_low", "difference_high"]], [[-unseen, unseen]] * len(paired))
