"""Paired comparisons of every two defences, on the same images."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.evaluation.image_scores import WORST_CASE, Scored
from jaxpure.intervals import holm, paired_p, share_difference
from jaxpure.names import without_option

ImageSet = Callable[[str, pd.Index], int]
"""Maps a row's name and the ids of some of its images to a number that identifies that set of images."""

_BySeed = dict[int, pd.DataFrame]
_ByAttack = dict[tuple[str, str, float], dict[str, _BySeed]]
"""Scores by attack, gradient and budget, then by purifier, and then by seed."""


def _compared(first: _BySeed, second: _BySeed, scorings: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Compare two purifiers. The image is the unit of sampling, so its difference is averaged over shared seeds."""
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


def _by_attack(all_scored: Sequence[Scored]) -> _ByAttack:
    """Group the scores. A single attack is its own worst case, and one without EOT is used for every EOT count."""
    grouped: _ByAttack = collections.defaultdict(dict)
    for settings, scores in all_scored:  # A worst case follows its attacks, and so replaces them.
        for attack, gradient in ((settings["attack"], settings["gradient"]), (WORST_CASE, "all")):
            grouped[attack, gradient, settings["budget"]].setdefault(settings["purifier"], {})[settings["seed"]] = (
                scores
            )
    for (attack, gradient, budget), purifiers in grouped.items():
        for name, by_seed in grouped.get((without_option(attack, "eot"), gradient, budget), {}).items():
            purifiers.setdefault(name, by_seed)
    return grouped


def paired_table(
    all_scored: Sequence[Scored],
    scorings: Sequence[str],
    seen: Collection[tuple[str, float]],
    image_set: ImageSet | None,
) -> pd.DataFrame:
    """The accuracy of `purifier` minus that of `other`, under each common attack and in their worst cases.

    `seen` holds the pairs of a purifier and a budget for which an adaptive attack was run.
    """
    grouped, order = _by_attack(all_scored), list(dict.fromkeys(each.settings["purifier"] for each in all_scored))
    attacks_on = collections.defaultdict(set)
    for settings, _ in all_scored:
        attacks_on[settings["purifier"], settings["budget"]].add((settings["attack"], settings["gradient"]))

    def is_new(pair: tuple[str, str], attack: str, gradient: str, budget: float) -> bool:
        """Whether the comparison repeats no other. Worst cases over different attacks must be robust accuracies."""
        first, second = (attacks_on[name, budget] for name in pair)
        if attack != WORST_CASE:
            return (attack, gradient) in first | second
        if len(first) > 1 and first == second:
            return True
        have_met = any(set(pair) <= grouped[*each, budget].keys() for each in first | second)
        return not (len(first) == len(second) == 1 and have_met) and all((name, budget) in seen for name in pair)

    rows = []
    for (attack, gradient, budget), purifiers in sorted(grouped.items(), key=lambda item: item[0][0] == WORST_CASE):
        sets = {name: image_set and image_set(name, pd.concat(own).index.unique(1)) for name, own in purifiers.items()}
        for first, second in itertools.combinations(sorted(purifiers, key=order.index), 2):
            if sets[first] == sets[second] and is_new((first, second), attack, gradient, budget):
                names = {"purifier": first, "other": second, "attack": attack, "gradient": gradient, "budget": budget}
                rows += [names | row for row in _compared(purifiers[first], purifiers[second], scorings)]
    return with_holm_correction(pd.DataFrame(rows)) if rows else pd.DataFrame()


def with_holm_correction(pairs: pd.DataFrame) -> pd.DataFrame:
    """The comparisons with `p_holm`. The Holm correction covers all rows of one scoring."""
    return pairs.assign(p_holm=pairs.groupby("scoring").p.transform(lambda p: holm(p.to_numpy())))
