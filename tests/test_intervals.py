import tracemalloc

import numpy as np
import pytest
from scipy import stats

from jaxpure.intervals import bootstrap, holm, mcnemar, wilson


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


def test_the_bootstrap_never_holds_all_its_weights():
    tracemalloc.start()
    bootstrap(np.arange(4000.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 4000 * 8 / 5
