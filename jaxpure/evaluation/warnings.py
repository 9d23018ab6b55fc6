"""Signs that an evaluation overstates robustness."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.summaries import COMBINATION, image_scores
from jaxpure.runs.cautions import Caution, near_chance
from jaxpure.runs.precision import too_coarse

_MARGIN = 0.002
"""AutoAttack's threshold for a gain by a black-box attack."""
_LEAST_COSINE = 0.8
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
    for warning in filter(None, rows.get("stride_warning", pd.Series()).dropna()):
        yield f"{purifier}: {warning}"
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


def _near_chance(purifier: str, records: pd.DataFrame) -> Iterator[str]:
    clean = image_scores(records.drop_duplicates("image"))["clean", "mean"]
    subject = "The classifier" if purifier == "none" else f"{purifier} with the classifier"
    if warning := near_chance(subject, clean.mean(), len(clean), records.classes.iloc[0]):
        yield warning if purifier == "none" else f"{warning} The purifier may also remove too much."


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


def _poor_gradients(cosines: pd.DataFrame) -> Iterator[Caution]:
    for row in cosines[cosines.cosine < _LEAST_COSINE].itertuples():
        text = (
            f"{row.purifier}: the {row.gradient} gradient has a cosine of {row.cosine:.3f} to the exact one, below "
            f"{_LEAST_COSINE}. A poor gradient looks like robustness: use the exact one, or the staged attack."
        )
        yield Caution(text, where={"purifier": row.purifier, "gradient": row.gradient})


def find_cautions(
    records: pd.DataFrame, cosines: pd.DataFrame | None = None, precision: str = "float32"
) -> list[Caution]:
    """What an evaluation's per-image records, its table `evaluate_gradient` and its score's precision call for."""
    found: list[Caution] = []
    for names, rows in records.groupby(COMBINATION, sort=False):
        combination = Combination(*names)
        warnings = list(_of_combination(combination, rows))
        differentiates = combination.purifier != "none" and GRADIENTS[combination.gradient].differentiates_purifier
        if differentiates and (warning := too_coarse(precision, "derivatives")):
            warnings.append(warning)
        found += [Caution(text, where=combination._asdict()) for text in warnings]
    for purifier, rows in records.groupby("purifier", sort=False):
        warnings = [*_near_chance(purifier, rows), *_black_beats_white(purifier, rows)]
        found += [Caution(text, where={"purifier": purifier}) for text in warnings]
    return found if cosines is None else [*found, *_poor_gradients(cosines)]
