import tracemalloc

import numpy as np
import pytest
from scipy import stats

from jaxpure.intervals import bootstrap, holm, mcnemar, mcnemar_images, wilson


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


@pytest.mark.parametrize(("difference", "discordant"), [(0.089, 0.15), (0.034, 0.3), (0.177, 0.177), (0.2, 1.0)])
def test_the_images_for_mcnemar_give_80_percent_power_in_a_simulation(difference, discordant):
    shares = [(discordant + difference) / 2, (discordant - difference) / 2, 1 - discordant]

    def power(images):
        gained, lost, _ = np.random.default_rng(0).multinomial(images, shares, 40_000).T
        return np.mean(2 * stats.binom.cdf(np.minimum(gained, lost), gained + lost, 0.5) < 0.05)

    needed = mcnemar_images(difference, discordant)
    error = 3 * (0.8 * 0.2 / 40_000) ** 0.5
    assert power(needed - 1) - error < 0.8 < power(needed) + error
