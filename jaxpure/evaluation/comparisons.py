"""Every two purifiers on the same images."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.evaluation.image_scores import Scored
from jaxpure.intervals import holm, paired_p, share_difference

_THREAT = ("attack", "gradient", "budget")
_BySeed = dict[int, pd.DataFrame]


def _compared(first: _BySeed, second: _BySeed, scorings: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The image is the unit of sampling, so its difference is the mean over the seeds that both have."""
    by_seed = [(first[seed] - second[seed]).dropna(how="all") for seed in first if seed in second]
    if not any(map(len, by_seed)):
        return
    differences = pd.concat(by_seed).groupby(level=0).mean()
    for scoring in scorings:
        robust, clean = (differences[side, scoring].to_numpy() for side in ("robust", "clean"))
        yield (
            {"scoring": scoring, "images": len(robust), "seeds": len(by_seed)}
            | share_difference(robust).columns("difference")
            | {"p": paired_p(robust), "p_holm": np.nan}
            | share_difference(clean).columns("clean_difference")
        )


def paired(all_scored: Sequence[Scored], scorings: Sequence[str]) -> pd.DataFrame:
    """The robust accuracy of `purifier` less that of `other`. All rows of one scoring are a family for Holm."""
    by_threat: dict[tuple[Any, ...], dict[str, _BySeed]] = collections.defaultdict(dict)
    for settings, scores in all_scored:
        threat = tuple(settings[key] for key in _THREAT)
        by_threat[threat].setdefault(settings["purifier"], {})[settings["seed"]] = scores
    table = pd.DataFrame(
        {"purifier": first, "other": second, **dict(zip(_THREAT, threat, strict=True)), **row}
        for threat, purifiers in by_threat.items()
        for first, second in itertools.combinations(purifiers, 2)
        for row in _compared(purifiers[first], purifiers[second], scorings)
    )
    if table.empty:
        return table
    return table.assign(p_holm=table.groupby("scoring").p.transform(lambda p: holm(p.to_numpy())))
