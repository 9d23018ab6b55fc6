"""How often each 95% interval contains the true value, in simulated samples of images. Prints a Markdown table."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxpure import intervals
from jaxpure.intervals import Interval

NOISE_SAMPLES = 8
LEVELS = np.arange(51)
_POPULATION = 200_000

Sampler = Callable[[np.random.Generator, int], np.ndarray]
"""A sampler returns the values of a number of images, with the images on the first axis."""


class Case(NamedTuple):
    """An interval and a population of images. The true value is the `estimand` of a very large sample."""

    method: str
    population: str
    interval: Callable[[np.ndarray], Interval]
    sample: Sampler
    estimand: Callable[[np.ndarray], float] = np.mean


def _shares(a: float, b: float) -> Sampler:
    """Each image has a Beta(a, b) probability of being classified correctly on a noise sample."""
    return lambda rng, images: rng.binomial(NOISE_SAMPLES, rng.beta(a, b, images)) / NOISE_SAMPLES


def _choice(values: list[float], probabilities: list[float]) -> Sampler:
    return lambda rng, images: rng.choice(values, images, p=probabilities)


def _share_differences(margin: float, shift: float, spread: float) -> Sampler:
    """Two purifiers share each image's normal margin, and the second moves it by a normal amount."""

    def sample(rng: np.random.Generator, images: int) -> np.ndarray:
        margins = rng.normal(margin, 3, images)
        probabilities = special.ndtr([margins + rng.normal(shift, spread, images), margins])
        return np.subtract(*rng.binomial(NOISE_SAMPLES, probabilities)) / NOISE_SAMPLES

    return sample


def _lognormal(sigma: float) -> Sampler:
    return lambda rng, images: rng.lognormal(0, sigma, images)


def _pairs(sigma: float) -> Sampler:
    """Two gains of an image have a common log-normal factor, and each has another of its own."""
    return lambda rng, images: rng.lognormal(0, 0.3, (images, 1)) * rng.lognormal([0.5, 0], [sigma, 0.1], (images, 2))


def _curves(roughness: float) -> Sampler:
    """A parabola is multiplied by each image's own scale, tilt and random walk."""

    def sample(rng: np.random.Generator, images: int) -> np.ndarray:
        position = LEVELS / LEVELS[-1]
        scale, tilt = rng.normal(0, 0.05, (2, images, 1))
        walk = rng.normal(0, roughness, (images, len(LEVELS))).cumsum(1)
        return (1 - (position - 0.3) ** 2) * np.exp(scale + tilt * position + walk)

    return sample


def _mixture(share: float, rare: tuple[float, float], usual: tuple[float, float]) -> Sampler:
    """A `share` of images comes from the `rare` normal distribution, given by its mean and standard deviation."""
    return lambda rng, n: np.where(rng.random(n) < share, rng.normal(*rare, n), rng.normal(*usual, n))


def _cases(
    method: str, interval: Callable, populations: dict[str, Sampler], estimand: Callable = np.mean
) -> list[Case]:
    return [Case(method, name, interval, sample, estimand) for name, sample in populations.items()]


_CURVES = {"smooth curves": _curves(0), "rough curves": _curves(0.015)}
CASES = [
    *_cases(
        "Wilson", intervals.mean_share, {f"accuracy {p:.0%}": _choice([1, 0], [p, 1 - p]) for p in (0.5, 0.85, 0.96)}
    ),
    *_cases(
        "Mean share",
        intervals.mean_share,
        {
            "U-shaped": _shares(0.3, 0.3),
            "nearly all 1": _shares(1, 0.08),
            "nearly all 0": _shares(0.05, 1),
            "bell-shaped": _shares(5, 5),
            "7/8, but 0 on 10% of images": _choice([7 / 8, 0], [0.9, 0.1]),
        },
    ),
    *_cases(
        "Tango",
        intervals.tango,
        {
            "5% gained, 5% lost": _choice([1, -1, 0], [0.05, 0.05, 0.9]),
            "15% gained, none lost": _choice([1, 0], [0.15, 0.85]),
            "40% gained, 10% lost": _choice([1, -1, 0], [0.4, 0.1, 0.5]),
        },
    ),
    *_cases(
        "Difference of shares",
        intervals.share_difference,
        {
            "similar purifiers": _share_differences(0, 0, 0.3),
            "one far better": _share_differences(0, 3, 2),
            "both near 100%": _share_differences(4, -1, 2),
            "7/8 on 25% of images, else 0": _choice([7 / 8, 0], [0.25, 0.75]),
        },
    ),
    *_cases(
        "Positive mean",
        intervals.positive_mean,
        {f"log-normal, σ = {sigma}": _lognormal(sigma) for sigma in (0.1, 0.5, 1)}
        | {"skewed to the left": lambda rng, images: rng.beta(8, 1.5, images)},
    ),
    *_cases(
        "Root mean square",
        intervals.root_mean_square,
        {f"log-normal, σ = {sigma}": _lognormal(sigma) for sigma in (0.1, 0.5)},
        lambda values: np.sqrt(np.mean(values**2)),
    ),
    *_cases(
        "Ratio of means",
        lambda pairs: intervals.ratio_of_means(*pairs.T),
        {f"log-normal, σ = {sigma}": _pairs(sigma) for sigma in (0.1, 0.5)},
        lambda pairs: np.divide(*pairs.mean(0)),
    ),
    *_cases("Peak", intervals.peak, _CURVES, lambda curves: curves.mean(0).max()),
    *_cases(
        "Level of the peak",
        functools.partial(intervals.peak_level, levels=LEVELS),
        _CURVES,
        lambda curves: curves.mean(0).argmax(),
    ),
    *_cases(
        "Student",
        intervals.student,
        {
            "normal": lambda rng, images: rng.normal(0, 1, images),
            "margins, 25% misclassified": _mixture(0.25, (-6, 4), (12, 5)),
            "changes of margin, large on 10% of images": _mixture(0.1, (8, 4), (0, 1)),
        },
    ),
]


def coverage(case: Case, sizes: list[int], samples: int) -> list[float]:
    """For each number of images, the share of `samples` seeded samples whose interval holds the true value."""
    rng = np.random.default_rng(0)
    truth = case.estimand(case.sample(rng, _POPULATION))

    # Discrete populations repeat their sorted samples, and Wilson's and Tango's intervals are slow.
    @functools.lru_cache(maxsize=512)
    def covers(values: bytes, shape: tuple[int, ...]) -> bool:
        _, low, high = case.interval(np.frombuffer(values).reshape(shape))
        return bool(low <= truth <= high)

    def trial(images: int) -> bool:
        values = case.sample(rng, images).astype(np.float64)
        return covers((np.sort(values) if values.ndim == 1 else values).tobytes(), values.shape)

    return [float(np.mean([trial(images) for _ in range(samples)])) for images in sizes]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--images", nargs="+", type=int, default=[4, 8, 16, 32, 128, 512])
    arguments.add_argument("--samples", type=int, default=4000)
    options = arguments.parse_args()
    print("| Interval | Population |", " | ".join(f"n = {images}" for images in options.images), "|")
    print("|---" * (2 + len(options.images)) + "|")
    for case in CASES:
        cells = " | ".join(f"{100 * share:.1f}" for share in coverage(case, options.images, options.samples))
        print(f"| {case.method} | {case.population} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
