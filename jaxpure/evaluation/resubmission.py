"""The chance that an attacked image survives when the attacker may submit it several times."""

import collections
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxpure.evaluation.image_scores import COMBINATION, WORST_CASE, Scored, surviving_in
from jaxpure.intervals import mean_share


def survival(survived: Int[np.ndarray, " images"], draws: int, submissions: int) -> Float[np.ndarray, " images"]:
    """An unbiased estimate of the chance that each image survives M submissions.

    For an image that survived c of N noise samples, with M ≤ N, the estimate is C(c, M) / C(N, M).
    """
    subsets = math.comb(draws, submissions)
    counts, places = np.unique(survived, return_inverse=True)
    return np.array([math.comb(count, submissions) / subsets for count in counts])[places]


def _counts(draws: int) -> list[int]:
    """The numbers of submissions in the table: all up to 10, then 20, 50, 100 and so on, and `draws` itself."""
    rounded = (digit * 10**power for power in range(1, len(str(draws))) for digit in (1, 2, 5))
    return sorted(count for count in {*range(1, 11), *rounded, draws} if count <= draws)


def _rows(scored: Scored) -> Iterator[dict[str, Any]]:
    draws, names = scored.settings["draws"], {key: scored.settings[key] for key in COMBINATION}
    survived = (surviving_in(scored.scores).dropna().to_numpy() * draws).round().astype(int)
    for count in _counts(draws) if draws > 1 and len(survived) else ():
        sizes = {"draws": draws, "images": len(survived), "submissions": count}
        yield names | sizes | mean_share(survival(survived, draws, count)).columns("survival")


def resubmission_table(all_scored: Sequence[Scored]) -> pd.DataFrame:
    """A row for each number of submissions, for each result that was scored on several noise samples."""
    rivals, counts = operator.itemgetter("purifier", "budget", "seed"), collections.defaultdict(set)
    for settings, _ in all_scored:
        counts[rivals(settings)].add(settings["draws"])
    # Joined folders may differ in their noise samples, and then a worst case has no single count of them.
    kept = (
        each for each in all_scored if each.settings["attack"] != WORST_CASE or len(counts[rivals(each.settings)]) == 1
    )
    return pd.DataFrame([row for scored in kept for row in _rows(scored)])
