"""Signs that an evaluation overstates robustness."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.summaries import COMBINATION, image_scores

_MARGIN = 0.002
"""AutoAttack's threshold for a gain by a black-box attack."""
_FLAWED_GRADIENTS = (
    ("zero", "zero_gradients", "The defence may mask gradients, or the loss may have saturated: try bpda and apgd-dlr"),
    ("not finite", "not_finite_gradients", "Such values were taken as 0: try float32, or bpda"),
)


def _of_combination(combination: Combination, rows: pd.DataFrame) -> Iterator[str]:
    purifier, attack, first = combination.purifier, ATTACKS[combination.attack], rows.iloc[0]
    name = f"{purifier} under {combination.attack} ({combination.gradient})"
    for flaw, column, advice in _FLAWED_GRADIENTS:
        if count := rows[column].sum():
            share, images = f"{count:,} of {rows.gradients.sum():,}", (rows[column] > 0).sum()
            yield f"{name}: {share} gradients were {flaw}, on {images:,} of the images. {advice}."
    if rows.probabilities.all():
        yield "The classifier seems to return probabilities. Attacks need logits: remove its softmax."
    if rows.outside.any():
        yield f"{purifier} gave the classifier inputs outside [0, 1]."
    for component in attack.components:
        if first.classes < component.fewest_classes:
            yield (
                f"{component.name} needs {component.fewest_classes} classes for its DLR loss. "
                f"With {first.classes}, it used the margin."
            )
    if attack.for_random_defences and first.random and GRADIENTS[combination.gradient].adaptive:
        yield (
            f"{purifier} is random, and {combination.attack} is made for fixed defences. "
            f"Use {attack.for_random_defences}."
        )
    for component in attack.components:
        gain = (rows.broken_by == component.name).mean()
        if component.black_box and not attack.black_box and gain > _MARGIN:
            yield (
                f"{name}: the black-box {component.name} broke {gain:.1%} of the images "
                "after all gradient attacks had failed."
            )


def _black_beats_white(purifier: str, records: pd.DataFrame) -> Iterator[str]:
    by_attack = records.groupby(["attack", "gradient"], sort=False)
    on_common_images = pd.DataFrame({key: image_scores(rows)["robust", "mean"] for key, rows in by_attack}).dropna()
    accuracy = on_common_images.mean()
    black = [key for key in accuracy.index if ATTACKS[key[0]].black_box or not GRADIENTS[key[1]].adaptive]
    white = [key for key in accuracy.index if key not in black]
    if not (white and len(on_common_images)):
        return
    best_white = min(accuracy[key] for key in white)
    for attack, gradient in black:
        if accuracy[attack, gradient] < best_white - _MARGIN:
            yield (
                f"{purifier}: {attack} ({gradient}), which has no gradient of the purifier, leaves "
                f"{accuracy[attack, gradient]:.1%}, and the best white-box attack {best_white:.1%}. "
                "The gradients mislead, or the attack is too short."
            )


def find_warnings(records: pd.DataFrame) -> list[str]:
    """The warnings that the per-image records of an evaluation call for."""
    found: list[str] = []
    for names, rows in records.groupby(COMBINATION, sort=False):
        found += _of_combination(Combination(*names), rows)
    for purifier, rows in records.groupby("purifier", sort=False):
        found += _black_beats_white(purifier, rows)
    return list(dict.fromkeys(found))
