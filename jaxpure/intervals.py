"""95% confidence intervals and paired tests, with the image as the unit of sampling."""

import bisect
import functools
import statistics
from typing import Any, NamedTuple

import numpy as np
import scipy  # Its parts load on first use. `scipy.stats` takes most of a second, and many runs never need it.
from jaxtyping import Bool, Float, Real

SIGNIFICANCE = 0.05
FEWEST_IMAGES = 6
"""A sign-flip test on n images gives a p-value of at least 2 / 2ⁿ, which is below 0.05 from six images up."""

_FLIPS = 2**14
_TRIAL_FLIPS = 2**10
_CLEARLY_NOT_SIGNIFICANT = 0.2
_MOST_SIGNS = 512
_SIGNS_AT_ONCE = 2**18
_POWER = 0.8
_Z = statistics.NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """An estimate and its 95% interval. The fields are numbers, or arrays of the same shape."""

    value: Any
    low: Any
    high: Any

    def columns(self, name: str) -> dict[str, Any]:
        """The estimate and its limits as the table columns name, name_low and name_high."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def _student_half_width(values: np.ndarray) -> Any:
    """Half the width of Student's interval of the mean over the first axis; NaN for a single image."""
    if (images := len(values)) < 2:
        return np.nan * values.mean(0)
    return scipy.special.stdtrit(images - 1, 0.975) * values.std(0, ddof=1) / images**0.5


def student(values: Float[np.ndarray, " images"]) -> Interval:
    """The mean with Student's interval, which is NaN for a single image."""
    values = np.asarray(values, np.float64)
    mean, half_width = values.mean(), _student_half_width(values)
    return Interval(mean, mean - half_width, mean + half_width)


def _over_mean(values: np.ndarray) -> np.ndarray:
    """Each value divided by the mean over images, or 0 where that mean is 0."""
    mean = values.mean(0)
    return values / np.where(mean == 0, 1, mean)


def _on_log_scale(estimate: Any, influences: np.ndarray) -> Interval:
    """Student's interval of log(estimate) by the delta method, from each image's influence on that logarithm."""
    factor = np.exp(_student_half_width(influences))
    return Interval(estimate, estimate / factor, estimate * factor)


def positive_mean(values: Float[np.ndarray, "images ..."]) -> Interval:
    """The mean m of values that are not negative, with the interval m exp(±t s / (m √n)); NaN for a single image.

    This is Student's interval for log m. It stays positive, and reaches further up than down, as skewed values need.
    """
    values = np.asarray(values, np.float64)
    return _on_log_scale(values.mean(0), _over_mean(values))


def root_mean_square(values: Float[np.ndarray, "images ..."]) -> Interval:
    """The root mean square over images, whose interval is the square root of the mean square's interval."""
    return Interval(*np.sqrt(positive_mean(np.square(values))))


def ratio_of_means(numerators: Float[np.ndarray, " images"], denominators: Float[np.ndarray, " images"]) -> Interval:
    """The ratio of two positive means over the same images, with Student's interval for its logarithm."""
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = numerators.mean() / denominators.mean()
    return _on_log_scale(ratio, _over_mean(numerators) - _over_mean(denominators))


def peak(curves: Float[np.ndarray, "images levels"]) -> Interval:
    """The maximum of the mean curve, with the interval of the mean at that level."""
    return positive_mean(curves[:, curves.mean(0).argmax()])


def peak_level(curves: Float[np.ndarray, "images levels"], levels: Real[np.ndarray, " levels"]) -> Interval:
    """The level at which the mean curve peaks, with an interval that is NaN for a single image.

    The interval spans every level whose paired difference from the peak has 0 within its Student's interval.
    """
    best = curves.mean(0).argmax()
    drops = curves[:, [best]] - curves
    plausible = levels[drops.mean(0) <= _student_half_width(drops)].astype(np.float64)
    limits = (plausible.min(), plausible.max()) if len(plausible) else (np.nan, np.nan)
    return Interval(levels[best], *limits)


def wilson(successes: Bool[np.ndarray, " images"]) -> Interval:
    """The share of successes with Wilson's interval, or NaN if there are no images."""
    if len(successes) == 0:
        return Interval(np.nan, np.nan, np.nan)
    shares = np.asarray(successes, np.float64)
    return Interval(shares.mean(), _share_low(shares), 1 - _share_low(1 - shares))


def _share_low(shares: np.ndarray) -> float:
    """The smallest mean share that the score test accepts.

    A smaller mean μ than the observed m is explained by unseen images of share 0. The variance is then μ (c - μ), with
    c = Σ x² / Σ x, and the limit is the smaller root of n (m - μ)² = z² μ (c - μ).
    """
    if (mean := shares.mean()) == 0:
        return 0.0
    scale = np.square(shares).mean() / mean
    weight = _Z**2 / len(shares)
    # This form of the root has no cancellation, so it is never negative.
    return mean**2 / (mean + weight * scale / 2 + np.sqrt(weight * mean * (scale - mean) + (weight * scale / 2) ** 2))


def mean_share(shares: Float[np.ndarray, " images"]) -> Interval:
    """The mean of per-image shares in [0, 1], with a score interval: Wilson's interval if every share is 0 or 1.

    The interval stays in [0, 1], and has a non-zero width even when all images have the same share. It is NaN if there
    are no images.
    """
    shares = np.asarray(shares, np.float64)
    if np.isin(shares, (0, 1)).all():
        return wilson(shares == 1)
    return Interval(shares.mean(), _share_low(shares), 1 - _share_low(1 - shares))


def _tango_low(gained: int, lost: int, images: int) -> float:
    """The smallest difference of shares that the score test accepts."""

    def rejected(difference: float) -> int:
        # Given the difference, the likeliest chance of a loss is the larger root of a quadratic.
        linear = (2 * images - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * images * lost * difference * (1 - difference)
        chance = (max(discriminant, 0) ** 0.5 - linear) / (4 * images)
        variance = images * (2 * chance + difference * (1 - difference))
        return 1 if gained - lost - images * difference > _Z * max(variance, 0) ** 0.5 else -1

    return -1.0 if lost == images else scipy.optimize.bisect(rejected, -1, 1)


def tango(differences: Float[np.ndarray, " images"]) -> Interval:
    """The difference of two paired shares, from each image's -1, 0 or 1, with the score interval of Tango 1998.

    Unlike Student's interval, it has a non-zero width even when few or no images differ.
    """
    gained, lost, images = int((differences > 0).sum()), int((differences < 0).sum()), len(differences)
    return Interval((gained - lost) / images, _tango_low(gained, lost, images), -_tango_low(lost, gained, images))


def share_difference(differences: Float[np.ndarray, " images"]) -> Interval:
    """The mean of per-image differences of shares, with an interval within [-1, 1].

    Where every difference is -1, 0 or 1, this is Tango's interval. Otherwise it is Student's interval, widened
    to allow for a share z² / (n + z²) of unseen images that differ by -1 or by 1: Wilson's upper limit for 0 of n.
    """
    if np.isin(differences, (-1, 0, 1)).all():
        return tango(differences)
    mean, low, high = student(differences)
    unseen = _Z**2 / (len(differences) + _Z**2)
    limits = np.fmin(low, mean - unseen * (1 + mean)), np.fmax(high, mean + unseen * (1 - mean))
    return Interval(mean, *np.clip(limits, -1, 1))


def mcnemar(first: Bool[np.ndarray, " images"], second: Bool[np.ndarray, " images"]) -> float:
    """The exact two-sided p-value that two paired shares are equal: the sign-flip test in closed form."""
    gained, changed = int((first & ~second).sum()), int((first != second).sum())
    return float(scipy.stats.binomtest(gained, changed).pvalue) if changed else 1.0


@functools.lru_cache(maxsize=1024)
def mcnemar_images(difference: float, discordant: float) -> int:
    """The number of images that `mcnemar` needs to detect a `difference` of two shares, with 80% power at 5%.

    `discordant` is the share of images on which the two sides disagree. The power is summed over the possible
    numbers of such images, since the usual normal approximation overstates the power of the exact test.
    """
    if not 0 < difference <= discordant <= 1:
        raise ValueError(f"Expected 0 < difference <= discordant <= 1, but got {difference=} and {discordant=}.")
    against = (1 - difference / discordant) / 2
    # The normal formula, corrected for continuity, stays below 7.9 discordant / difference² + 2 / difference.
    enough = int(10 * discordant / difference**2 + 4 / difference)
    binomial = scipy.stats.binom
    changed = np.arange(binomial.isf(1e-12, enough, discordant) + 1)
    most_against = binomial.ppf(0.025, changed, 0.5) - 1
    found = binomial.cdf(most_against, changed, against) + binomial.cdf(most_against, changed, 1 - against)
    return bisect.bisect_left(
        range(enough), _POWER, key=lambda images: binomial.pmf(changed, images, discordant) @ found
    )


def _chernoff_bound(differences: np.ndarray) -> float:
    """An upper bound on the exact sign-flip p-value: 2 exp(-λ |Σ d|) Π cosh(λ d), which holds for every λ > 0."""
    total = abs(differences.sum())
    rates = total / np.square(differences).sum() * 1.25 ** np.arange(16)
    scaled = np.outer(rates, differences)
    return 2 * float(np.exp(((np.logaddexp(scaled, -scaled) - np.log(2)).sum(1) - rates * total).min()))


def _sign_flip_p(differences: np.ndarray, flips: int) -> float:
    """SciPy's test, which is exact if `flips` covers every pattern of signs and is seeded otherwise."""
    result = scipy.stats.permutation_test(
        [differences],
        # Sums of shares often tie, and the rounding keeps floating-point error from breaking those ties.
        lambda flipped, axis: np.abs(flipped.sum(axis)).round(9),
        permutation_type="samples",
        vectorized=True,
        n_resamples=flips,
        batch=_SIGNS_AT_ONCE // len(differences),
        alternative="greater",
        rng=0,
    )
    return float(result.pvalue)


def paired_p(differences: Float[np.ndarray, " images"]) -> float:
    """The two-sided p-value of the paired permutation test, which flips the sign of each image's difference.

    The p-value is exact if at most 14 differences are not 0, or if those all have one size or one sign. Otherwise it
    comes from 16,384 seeded flips, or from 1,024 if they give more than 0.2. Where the exact p-value is certainly
    smaller than the flips can resolve, Chernoff's upper bound on it is returned. More than 512 differences are flipped
    in 512 groups, which is still a valid test and bounds its time. A difference that is not finite gives NaN.
    """
    if not np.isfinite(differences).all():
        return np.nan
    changed = np.asarray(differences, np.float64)[np.abs(differences) > 1e-12]
    sizes = np.abs(changed)
    if np.allclose(sizes, sizes[:1], rtol=1e-9, atol=0) or len(set(changed > 0)) == 1:
        return mcnemar(changed > 0, changed < 0)
    changed /= sizes.max()
    if len(changed) <= np.log2(_FLIPS):
        return _sign_flip_p(changed, _FLIPS)
    if (bound := _chernoff_bound(changed)) < 1 / _FLIPS:
        return bound
    groups = np.bincount(np.arange(len(changed)) % _MOST_SIGNS, changed)
    trial = _sign_flip_p(groups, _TRIAL_FLIPS)
    return trial if trial > _CLEARLY_NOT_SIGNIFICANT else _sign_flip_p(groups, _FLIPS)


def holm(p_values: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    """p-values adjusted so that the chance of any false discovery in the family is controlled (Holm 1979)."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
