import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxpure.analysis.intervals import bootstrap, holm, mcnemar, wilson
from jaxpure.analysis.summaries import summarize
from jaxpure.report.findings import findings


def test_wilson_matches_newcombes_worked_example():
    assert wilson(np.arange(263) < 81)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_bootstrap_matches_scipy():
    values = np.random.default_rng(0).exponential(size=200)
    theirs = stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert bootstrap(values) == pytest.approx((values.mean(), *theirs), abs=0.012)
    assert np.isnan(bootstrap(values[:1]).low)


def test_paired_tests_by_hand():
    first = np.array([True] * 6 + [False] * 20)
    assert mcnemar(first, np.zeros(26, bool)) == pytest.approx(2 / 2**6)
    assert holm(np.array([0.04, 0.01, 0.03, 0.005])) == pytest.approx([0.06, 0.03, 0.06, 0.02])


def verdicts(clean, **columns):
    common = {"coupling": "shared", "horizon": 200, "label": 1, "input_clean": 1, "input_attacked": 0, "attacked": 1}
    return pd.DataFrame({"image": np.arange(len(clean)), "clean": clean} | common | columns)


def test_damage_counts_only_images_that_were_right():
    records = verdicts([1, 0, 0, 1, 0], input_clean=[1, 1, 0, 0, 1], attacked=[1, 1, 1, 0, 0])
    row = summarize({"horizon": records})["horizon"].iloc[0]
    assert (row.damage, row.damage_images, row.clean, row.attacked, row.both) == (2 / 3, 3, 0.4, 0.6, 0.2)


def test_only_large_paired_differences_survive_twelve_comparisons():
    def setting(alpha, steps, gained):
        return verdicts((np.arange(100) < 50 + gained).astype(int), alpha=alpha, steps=steps)

    gained = {1: 20, 2: 7}  # 7 of 7 changes has p = 0.016 alone
    records = pd.concat([setting(1.0, 0, 0), *(setting(0.5, k, gained.get(k, 0)) for k in range(1, 13))])
    tables = summarize({"damping": records})
    clean = tables["damping_paired"].query("measure == 'clean'").set_index("steps")
    assert list(clean.difference[[1, 2, 3]]) == pytest.approx([0.2, 0.07, 0])
    assert list(clean.index[clean.p < 0.05]) == [1, 2]
    assert list(clean.index[clean.survives]) == [1]
    assert "12 comparisons, a = 0.5, K = 1 changes clean by +20.0 points" in findings(tables)[0]


def test_rho_is_the_ratio_of_early_to_late_means():
    rows = [(image, q / 10, (image + 1) * q) for image in range(4) for q in range(1, 10)]
    records = pd.DataFrame(rows, columns=["image", "q", "ratio"]).assign(coupling="shared", horizon=100, epsilon=1e-3)
    row = summarize({"injection": records})["injection_summary"].iloc[0]
    assert (row.early, row.late, row.rho, row.rho_low, row.rho_high) == pytest.approx((5, 20, 0.25, 0.25, 0.25))
