import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from benchmarks.interval_coverage import CASES, coverage
from jaxpure.intervals import (
    FEWEST_IMAGES,
    holm,
    mcnemar,
    mcnemar_images,
    mean_share,
    paired_p,
    peak,
    peak_level,
    positive_mean,
    ratio_of_means,
    root_mean_square,
    share_difference,
    student,
    tango,
    wilson,
)


def exact_p(steps):
    """The sign-flip p-value of whole numbers, from the distribution of their sum by convolution."""
    chances = np.ones(1)
    for size in np.abs(steps):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    sums = 2 * np.arange(len(chances)) - np.abs(steps).sum()
    return chances[np.abs(sums) >= abs(steps.sum())].sum()


def steps_with_z(images, z):
    """Whole numbers from -4 to 4, whose sum is about `z` standard deviations of the sign-flip distribution."""
    steps = np.random.default_rng(0).integers(1, 5, images)
    steps[steps.cumsum() > (steps.sum() + z * np.linalg.norm(steps)) / 2] *= -1
    return np.random.default_rng(1).permutation(steps)


def test_wilson_matches_newcombes_worked_example():
    assert wilson(np.arange(263) < 81)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)


_SKEWED = {"log-normal, σ = 1", "changes of margin, large on 10% of images"}
_SAMPLES = 400


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.method}: {case.population}")
def test_intervals_cover_the_true_value_from_four_images_up(case):
    """The floors are the lowest coverages in docs/methods.md, minus three standard errors of this simulation."""
    floor = 0.91
    if case.method == "Wilson":
        floor = 0.85
    elif case.population in _SKEWED or (case.method, case.population) == ("Root mean square", "log-normal, σ = 0.5"):
        floor = 0.77 if case.method == "Student" else 0.88
    assert min(coverage(case, [4, 8, 32], _SAMPLES)) > floor - 3 * (floor * (1 - floor) / _SAMPLES) ** 0.5


@pytest.mark.parametrize("share", [1 / 8, 0.5, 7 / 8])
def test_identical_shares_allow_for_unseen_images(share):
    unseen = stats.binomtest(0, 8).proportion_ci(method="wilson").high
    values = np.full(8, share)
    assert mean_share(values) == pytest.approx((share, share * (1 - unseen), share + (1 - share) * unseen))
    assert share_difference(values) == pytest.approx(
        (share, share - (1 + share) * unseen, share + (1 - share) * unseen)
    )


@pytest.mark.parametrize("correct", [0, 3, 8])
def test_the_interval_of_shares_tends_to_wilsons(correct):
    shares = np.where(np.arange(8) < correct, 1 - 1e-9, 1e-9)
    assert mean_share(shares)[1:] == pytest.approx(stats.binomtest(correct, 8).proportion_ci(method="wilson"), abs=1e-6)


def test_intervals_stay_within_the_possible_values():
    for shares in itertools.combinations_with_replacement([0, 1 / 3, 2 / 3, 1], 3):
        value, low, high = mean_share(np.array(shares))
        assert 0 <= low <= value <= high <= 1
        value, low, high = share_difference(2 * np.array(shares) - 1)
        assert -1 <= low <= value <= high <= 1
    assert positive_mean(np.array([0, 0, 0.01, 50])).low > 0
    assert positive_mean(np.zeros(4)) == (0, 0, 0)
    assert np.isnan([positive_mean(np.ones(1)).low, peak_level(np.ones((1, 3)), np.arange(3)).high]).all()


def test_intervals_on_32_images_are_about_as_wide_as_students():
    rng = np.random.default_rng(0)
    shares, gains = rng.binomial(8, rng.beta(0.3, 0.3, (2, 32))) / 8, rng.lognormal(0, 0.3, 32)
    for interval, values in (
        (mean_share, shares[0]),
        (share_difference, shares[0] - shares[1]),
        (positive_mean, gains),
    ):
        reference = stats.ttest_1samp(values, 0).confidence_interval()
        assert np.ptp(interval(values)[1:]) == pytest.approx(np.ptp(reference), rel=0.1)


def test_intervals_on_the_log_scale_agree_with_the_bootstrap_on_many_images():
    rng = np.random.default_rng(0)
    first, second = rng.lognormal(0, 0.4, 500) * rng.lognormal(0, 0.2, (2, 500))
    for ours, statistic in (
        (root_mean_square(first), lambda a, b, axis: np.sqrt((a**2).mean(axis))),
        (ratio_of_means(first, second), lambda a, b, axis: a.mean(axis) / b.mean(axis)),
    ):
        theirs = stats.bootstrap([first, second], statistic, paired=True, method="percentile", rng=0)
        assert ours.value == pytest.approx(statistic(first, second, 0))
        assert ours[1:] == pytest.approx(theirs.confidence_interval, abs=0.2 * theirs.standard_error)


def test_the_level_of_a_peak_is_uncertain_only_among_levels_that_the_images_disagree_on():
    curves = np.array([[1, 5, 4, 1], [1, 4, 5, 1], [1, 5, 4, 1], [1, 5, 4, 1]]) + 10.0 * np.arange(4)[:, None]
    assert peak_level(curves, np.array([30, 20, 10, 0])) == (20, 10, 20)
    assert peak(curves).value == student(curves[:, 1]).value == 19.75


@pytest.mark.parametrize("images", range(1, 9))
def test_no_p_value_is_below_what_sign_flips_allow(images):
    p = paired_p(0.5 + np.arange(images) / 1000)
    assert p == pytest.approx(2 / 2**images)
    assert (p < 0.05) == (images >= FEWEST_IMAGES)


@pytest.mark.parametrize("scale", [1 / 3, 0.1, 1e-9, 1e6])
def test_p_is_exact_on_few_differences_with_ties_and_zeros(scale):
    for steps in np.random.default_rng(0).integers(-2, 5, (5, 11)):
        assert paired_p(np.pad(steps, 50) * scale) == pytest.approx(exact_p(steps))


@pytest.mark.parametrize(("images", "z"), [(20, 1), (20, 2), (200, 2), (200, 3)])
def test_p_from_random_flips_repeats_and_is_near_the_exact_one(images, z):
    steps = steps_with_z(images, z)
    p, exact = paired_p(steps / 7), exact_p(steps)
    assert p == paired_p(steps / 7)
    assert p == pytest.approx(exact, abs=4 * (exact / (1024 if exact > 0.2 else 16_384)) ** 0.5)


@pytest.mark.parametrize(("images", "z"), [(32, 4.6), (512, 5), (3000, 8)])
def test_a_clear_difference_survives_500_comparisons_and_p_is_not_below_the_exact_one(images, z):
    steps = steps_with_z(images, z)
    assert steps.min() < 0
    assert exact_p(steps) <= paired_p(steps / 7) < 0.05 / 500


def test_p_on_10_000_images_takes_bounded_memory():
    differences = steps_with_z(10_000, 2.5) / 7
    tracemalloc.start()
    p = paired_p(differences)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40e6
    # The variance of 512 groups has a relative error of 6%, which is 3% of z.
    assert stats.norm.isf(p / 2) == pytest.approx(2.5, rel=0.1)


def test_paired_tests_by_hand():
    first = np.array([True] * 6 + [False] * 20)
    assert mcnemar(first, np.zeros(26, bool)) == pytest.approx(2 / 2**6)
    assert holm(np.array([0.04, 0.01, 0.03, 0.005])) == pytest.approx([0.06, 0.03, 0.06, 0.02])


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
