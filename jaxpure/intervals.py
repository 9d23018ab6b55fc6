"""95% intervals and paired tests, with the image as the unit of sampling."""

import bisect
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, stats

_RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 2**18
_POWER = 0.8


class Interval(NamedTuple):
    """An estimate and its 95% interval; numbers, or arrays of one shape."""

    value: Any
    low: Any
    high: Any

    def columns(self, name: str) -> dict[str, Any]:
        """As the table columns name, name_low and name_high."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def bootstrap(
    values: Float[np.ndarray, "images ..."], statistic: Callable[[np.ndarray], np.ndarray] = lambda means: means
) -> Interval:
    """The percentile interval of a function of the means over images; NaN for a single image.

    `statistic` gets the means with a leading axis of resamples. The resampling is seeded, so reports repeat.
    """
    values, count = np.asarray(values, np.float64), len(values)
    estimate = statistic(values.mean(0)[None])[0]
    if count < 2:
        return Interval(estimate, estimate * np.nan, estimate * np.nan)
    generator, at_once = np.random.default_rng(0), max(1, _WEIGHTS_AT_ONCE // count)
    means = []
    for start in range(0, _RESAMPLES, at_once):
        weights = generator.multinomial(count, np.full(count, 1 / count), min(at_once, _RESAMPLES - start)) / count
        means.append(np.tensordot(weights, values, 1))
    low, high = np.percentile(statistic(np.concatenate(means)), [2.5, 97.5], axis=0)
    return Interval(estimate, low, high)


def student(values: Float[np.ndarray, " images"]) -> Interval:
    """The mean with Student's interval, which unlike the bootstrap's is wide enough on a few images; NaN for one."""
    values, count = np.asarray(values, np.float64), len(values)
    reach = stats.t.ppf(0.975, count - 1) * values.std(ddof=1) / count**0.5 if count > 1 else np.nan
    return Interval(values.mean(), values.mean() - reach, values.mean() + reach)


def wilson(successes: Bool[np.ndarray, " images"]) -> Interval:
    """A share with Wilson's interval; NaN if there is nothing to count."""
    if len(successes) == 0:
        return Interval(np.nan, np.nan, np.nan)
    return Interval(
        successes.mean(), *stats.binomtest(int(successes.sum()), len(successes)).proportion_ci(method="wilson")
    )


def _tango_low(gained: int, lost: int, images: int) -> float:
    """The smallest difference of shares that the score test accepts."""
    z = stats.norm.ppf(0.975)

    def rejected(difference: float) -> int:
        # Given the difference, the likeliest chance of a loss is the larger root of a quadratic.
        linear = (2 * images - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * images * lost * difference * (1 - difference)
        chance = (max(discriminant, 0) ** 0.5 - linear) / (4 * images)
        variance = images * (2 * chance + difference * (1 - difference))
        return 1 if gained - lost - images * difference > z * max(variance, 0) ** 0.5 else -1

    return -1.0 if lost == images else optimize.bisect(rejected, -1, 1)


def tango(differences: Float[np.ndarray, " images"]) -> Interval:
    """The difference of two paired shares, from each image's -1, 0 or 1, with the score interval of Tango 1998.

    Unlike the bootstrap's and Student's, it keeps a width when few images differ, or none.
    """
    gained, lost, images = int((differences > 0).sum()), int((differences < 0).sum()), len(differences)
    return Interval((gained - lost) / images, _tango_low(gained, lost, images), -_tango_low(lost, gained, images))


def mcnemar(first: Bool[np.ndarray, " images"], second: Bool[np.ndarray, " images"]) -> float:
    """The exact two-sided p-value that two paired shares are equal."""
    gained, changed = int((first & ~second).sum()), int((first != second).sum())
    return float(stats.binomtest(gained, changed).pvalue) if changed else 1.0


@functools.lru_cache(maxsize=1024)
def mcnemar_images(difference: float, discordant: float) -> int:
    """The images with which `mcnemar` finds a true `difference` of two shares with 80% power, at 5%.

    `discordant` is the share of images on which the two sides disagree. The power is summed over the number of those,
    since the usual normal formula promises more than the exact test gives.
    """
    if not 0 < difference <= discordant <= 1:
        raise ValueError(f"Needs 0 < difference <= discordant <= 1, not {difference} and {discordant}.")
    against = (1 - difference / discordant) / 2
    # The normal formula, corrected for continuity, stays below 7.9 discordant / difference² + 2 / difference.
    enough = int(10 * discordant / difference**2 + 4 / difference)
    changed = np.arange(stats.binom.isf(1e-12, enough, discordant) + 1)
    most_against = stats.binom.ppf(0.025, changed, 0.5) - 1
    found = stats.binom.cdf(most_against, changed, against) + stats.binom.cdf(most_against, changed, 1 - against)
    return bisect.bisect_left(
        range(enough), _POWER, key=lambda images: stats.binom.pmf(changed, images, discordant) @ found
    )


def paired_p(differences: Float[np.ndarray, " images"]) -> float:
    """The two-sided p-value that their mean is 0: McNemar's if all that are not 0 have one size, else Student's."""
    sizes = np.abs(differences[~np.isclose(differences, 0)])
    if np.allclose(sizes, sizes[:1]):
        return mcnemar(differences.round(9) > 0, differences.round(9) < 0)
    return float(stats.ttest_1samp(differences, 0).pvalue)


def holm(p_values: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    """p-values adjusted so that the chance of any false discovery in the family is controlled (Holm 1979)."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
