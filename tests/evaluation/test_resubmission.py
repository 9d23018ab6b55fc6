import itertools

import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.evaluation.image_scores import WORST_CASE, Scored
from jaxpure.evaluation.resubmission import resubmission_table, survival
from tests.evaluation import linear


def test_the_estimate_is_the_share_of_all_subsets_of_the_samples_that_survive():
    for submissions in (1, 3, 6):
        subsets = list(itertools.combinations(range(6), submissions))
        expected = [np.mean([max(subset) < survived for subset in subsets]) for survived in range(7)]
        np.testing.assert_allclose(survival(np.arange(7), 6, submissions), expected, atol=1e-12)


def test_survival_falls_as_the_power_of_each_images_accuracy(without_checks):
    labels, distances = linear.distances(linear.X, classes=2)
    budget = float(np.median(distances)) / 2
    settings = {"attack": "pgd", "iterations": 4, "eot": 2, "budget": budget, "draws": 600}
    result = jaxpure.evaluate(linear.gaussian(0.1), linear.two_logits, linear.X, labels, **settings)
    table, accuracies = result.resubmission.set_index("submissions"), linear.accuracy_under_noise(linear.X, 0.1, budget)
    assert list(table.index) == [*range(1, 11), 20, 50, 100, 200, 500, 600]
    for count in (1, 2, 5, 20):
        assert table.survival[count] == pytest.approx((accuracies**count).mean(), abs=0.015)
    by_scoring = result.table.set_index("scoring").robust
    assert list(table.survival[[1, 600]]) == pytest.approx(list(by_scoring[["mean", "worst"]]))


def test_a_worst_case_over_different_numbers_of_samples_has_no_rows():
    def scored(attack, draws):
        settings = {"purifier": "p", "attack": attack, "gradient": "exact", "budget": 1, "seed": 0, "draws": draws}
        return Scored(settings, pd.DataFrame({("robust", "mean"): [1.0, 0.0]}))

    assert WORST_CASE in set(resubmission_table([scored("a", 2), scored("b", 2), scored(WORST_CASE, 2)]).attack)
    assert set(resubmission_table([scored("a", 2), scored("b", 1), scored(WORST_CASE, 2)]).attack) == {"a"}
