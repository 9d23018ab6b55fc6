"""Signs that an evaluation overstates robustness."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.analysis.robustness import CELL, image_scores
from jaxpure.attacks.losses import FEWEST_CLASSES
from jaxpure.attacks.suites import ATTACKS

_MARGIN = 0.002
"""AutoAttack's threshold for a gain by a black-box attack."""
_RATIO_LOSSES = {"apgd-dlr": "dlr", "diffattack-dlr": "dlr", "apgd-t": "targeted"}


def _of_cell(rows: pd.DataFrame, purifier: str, attack: str, gradient: str) -> Iterator[str]:
    name, first, members = f"{purifier} under {attack} ({gradient})", rows.iloc[0], ATTACKS[attack].members
    flaws = {
        "zero": (
            "zero_gradients",
            "The defence may mask gradients, or the loss may have saturated: try bpda and apgd-dlr",
        ),
        "not finite": ("not_finite_gradients", "Such values were taken as 0: try float32, or bpda"),
    }
    for kind, (column, advice) in flaws.items():
        if count := rows[column].sum():
            share, images = f"{count:,} of {rows.gradients.sum():,}", (rows[column] > 0).sum()
            yield f"{name}: {share} gradients were {kind}, on {images:,} of the images. {advice}."
    if rows.probabilities.all():
        yield "The classifier seems to return probabilities. Attacks need logits: remove its softmax."
    if rows.outside.any():
        yield f"{purifier} gave the classifier inputs outside [0, 1]."
    for member in members:
        if first.classes < (fewest := FEWEST_CLASSES.get(_RATIO_LOSSES.get(member, ""), 0)):
            yield f"{member} needs {fewest} classes for its DLR loss. With {first.classes}, it used the margin."
    if attack == "autoattack" and first.random and gradient != "classifier":
        yield f"{purifier} is random, and autoattack is made for fixed defences. Use autoattack-rand."
    if len(members) > 1 and (gain := (rows.broken_by == "square").mean()) > _MARGIN:
        yield f"{name}: the black-box square broke {gain:.1%} of the images after all gradient attacks had failed."


def _black_beats_white(purifier: str, records: pd.DataFrame) -> Iterator[str]:
    cells = {key: image_scores(rows)["robust", "mean"] for key, rows in records.groupby(CELL[1:], sort=False)}
    common = pd.DataFrame(cells).dropna()
    black = [key for key in cells if key[0] == "square" or key[1] == "classifier"]
    white = [key for key in cells if key not in black]
    if white and len(common):
        accuracy = common.mean()
        best = min(accuracy[key] for key in white)
        for attack, gradient in black:
            if accuracy[attack, gradient] < best - _MARGIN:
                yield (
                    f"{purifier}: {attack} ({gradient}), which has no gradient of the purifier, leaves "
                    f"{accuracy[attack, gradient]:.1%}, and the best white-box attack {best:.1%}. "
                    "The gradients mislead, or the attack is too short."
                )


def doubts(records: pd.DataFrame) -> list[str]:
    """The warnings that the per-image records of an evaluation call for."""
    found = [doubt for cell, rows in records.groupby(CELL, sort=False) for doubt in _of_cell(rows, *cell)]
    found += [d for name, rows in records.groupby("purifier", sort=False) for d in _black_beats_white(name, rows)]
    return list(dict.fromkeys(found))
