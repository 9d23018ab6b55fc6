import tracemalloc

import numpy as np
import pytest
from scipy import stats

from jaxpure.intervals import bootstrap, holm, mcnemar, mcnemar_images, tango, wilson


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


@pytest.mark.parametrize(("gained", "lost", "images"), [(1, 7, 21), (40, 20, 160), (3, 0, 16), (0, 0, 16), (0, 0, 1)])
def test_at_tangos_limits_the_best_fitting_table_is_just_rejected(gained, lost, images):
    counts = np.array([gained, lost, images - gained - lost])
    for limit in tango(np.repeat([1, -1, 0], counts))[1:]:
        losses = np.linspace(max(0, -limit), (1 - limit) / 2, 100_001)[:, None]
        chances = (np.array([limit, 0, 1 - limit]) + losses * [1, 1, -2]).clip(min=1e-300)
        expected = images * chances[(np.log(chances) @ counts).argmax()]
        assert ((counts - expected) ** 2 / expected).sum() == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_tangos_interval_stays_within_what_shares_allow(sign):
    value, *limits = tango(np.full(5, sign))
    assert (value, sorted(sign * np.array(limits))) == (sign, pytest.approx([2 * wilson(np.ones(5, bool)).low - 1, 1]))
