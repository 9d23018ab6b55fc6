"""From votes to a radius (Cohen, Rosenfeld and Kolter 2019, theorem 1)."""

import bisect

import numpy as np
import scipy
from jaxtyping import ArrayLike, Float, Int

ABSTAINS = -1


def lower_bound(wins: Int[ArrayLike, "..."], samples: int, alpha: float) -> Float[np.ndarray, "..."]:
    """The one-sided Clopper-Pearson bound on the top class's probability, which fails with probability `alpha`."""
    wins = np.asarray(wins)
    return np.where(wins > 0, scipy.stats.beta.ppf(alpha, np.maximum(wins, 1), samples - wins + 1), 0.0)


def fewest_wins(samples: int, alpha: float) -> int:
    """The fewest votes for the top class at which `lower_bound` reaches 1/2. With fewer, the classifier abstains."""
    return bisect.bisect_left(range(samples + 1), 0.5, key=lambda wins: float(lower_bound(wins, samples, alpha)))


def radius(sigma: float, wins: Int[ArrayLike, "..."], samples: int, alpha: float) -> Float[np.ndarray, "..."]:
    """The certified radius σ Φ⁻¹(`lower_bound`), which is 0 for an abstention."""
    return sigma * scipy.stats.norm.ppf(np.maximum(lower_bound(wins, samples, alpha), 0.5))
