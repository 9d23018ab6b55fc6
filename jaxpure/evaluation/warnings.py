"""Signs that an evaluation overstates robustness."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pandas as pd

from jaxpure.attacks.catalogue import OUTSIDE, Attack, attack_named
from jaxpure.attacks.gradients import RACED, mode_named
from jaxpure.evaluation.combinations import attack_label, the_purifier
from jaxpure.evaluation.image_scores import image_scores, surviving_share
from jaxpure.evaluation.verdicts import CHECKS, ROW
from jaxpure.inputs.precision import too_coarse
from jaxpure.runs.records import Tables
from jaxpure.runs.warnings import TableWarning, near_chance
from jaxpure.settings import as_text
from jaxpure.threats.base import exceeds_budget

_LEAST_GAIN = 0.002
"""AutoAttack's threshold for the share of images that only a black-box attack breaks."""
_LEAST_COSINE = 0.8
_UNCHANGED = 1e-5
_FLAWED_GRADIENTS = (
    ("zero", "zero_gradients", "The defence may mask gradients, or the loss may have saturated: use --attack auto"),
    ("not finite", "not_finite_gradients", "Those values were replaced by 0: try --precision float32 or --attack auto"),
)


def _subject(purifier: str, attack: str, gradient: str) -> str:
    return f"Attack {attack_label(attack, gradient)} on {the_purifier(purifier)}"


def _distance_warnings(name: str, attack: Attack, rows: pd.DataFrame) -> Iterator[str]:
    if count := rows.image[rows.projected].nunique():
        yield (
            f"{name}: {count:,} of the attacked images exceeded the budget or the pixel range [0, 1]. They were "
            "projected back before scoring."
        )
    if count := rows.image[exceeds_budget(rows.distance, rows.budget)].nunique():
        yield (
            f"{name}: rounding to 8 bits moved {count:,} of the attacked images beyond the budget, by up to "
            f"{(rows.distance - rows.budget).max():.2g}. They were scored without correction."
        )
    if attack is OUTSIDE and rows.budget.max() > 0 and rows.distance.max() < _UNCHANGED:
        yield f"{name}: every attacked image equals its clean image, so the attack had no effect."


def _gradient_warnings(name: str, rows: pd.DataFrame) -> Iterator[str]:
    for flaw, column, advice in _FLAWED_GRADIENTS:
        if count := rows[column].sum():
            share, images = f"{count:,} of {rows.gradients.sum():,}", rows.image[rows[column] > 0].nunique()
            yield f"{name}: {share} gradients were {flaw}, on {images:,} of the images. {advice}."
    if rows.probabilities.all():
        yield "The classifier seems to return probabilities, but this attack needs logits. Remove the final softmax."


def _attack_warnings(purifier: str, attack_name: str, gradient: str, rows: pd.DataFrame) -> Iterator[str]:
    attack, first = attack_named(attack_name), rows.iloc[0]
    name = _subject(purifier, attack_name, gradient)
    yield from _distance_warnings(name, attack, rows)
    if gradient != RACED:  # The auto attack discards a flawed gradient, and takes the logarithm of probabilities.
        yield from _gradient_warnings(name, rows)
    if rows.outside.any():
        yield f"{the_purifier(purifier, 'The')} passed pixel values outside [0, 1] to the classifier."
    for warning in filter(None, rows.stride_warning):
        yield f"This warning concerns {the_purifier(purifier)}. {warning}"
    for component in attack.components:
        if first.classes < component.fewest_classes:
            yield (
                f"Attack {component.name} needs at least {component.fewest_classes} classes for its DLR loss. "
                f"The classifier has {first.classes}, so the attack used the margin loss instead."
            )
    if attack.for_random_defences and first.random and mode_named(gradient).adaptive:
        yield (
            f"The defence with {the_purifier(purifier)} is random, but {attack_name} is designed for "
            f"deterministic defences, so the accuracy may be too high. Use {attack.for_random_defences}."
        )
    for component in attack.components:
        gain = (rows.broken_by == component.name).mean()
        if component.black_box and not attack.black_box and gain > _LEAST_GAIN:
            yield (
                f"{name}: the black-box attack {component.name} broke {gain:.1%} of the images after all gradient "
                "attacks had failed on them. This suggests that the gradient is masked."
            )


def _near_chance(purifier: str, records: pd.DataFrame, *, is_bare: bool) -> Iterator[str]:
    clean = image_scores(records.drop_duplicates("image"))["clean", "mean"]
    defence = f"The defence with {the_purifier(purifier)}"
    subject = "The classifier" if purifier == "none" else purifier if is_bare else defence
    if warning := near_chance(subject, clean.mean(), len(clean), records.classes.iloc[0]):
        yield warning if is_bare else f"{warning} The purifier may also remove too much of the image."


def _black_beats_white(purifier: str, records: pd.DataFrame) -> Iterator[str]:
    """Warn if a black-box attack beats all white-box attacks, at one budget and on the mean over the seeds."""
    by_attack = records.groupby(["attack", "gradient"], sort=False)
    by_image = {key: surviving_share(rows).groupby(level=0).mean() for key, rows in by_attack}
    on_common_images = pd.DataFrame(by_image).dropna()
    accuracy = on_common_images.mean()
    black = [key for key in accuracy.index if attack_named(key[0]).black_box or not mode_named(key[1]).adaptive]
    white = [key for key in accuracy.index if key not in black]
    if not (white and len(on_common_images)):
        return
    best_white = min(accuracy[key] for key in white)
    for attack, gradient in black:
        if accuracy[attack, gradient] < best_white - _LEAST_GAIN:
            yield (
                f"{the_purifier(purifier, 'The')} has an accuracy of {accuracy[attack, gradient]:.1%} under "
                f"{attack_label(attack, gradient)}, which does not use the purifier's gradient, but {best_white:.1%} "
                "under the strongest white-box attack. A white-box attack should be the stronger one, so its gradients "
                "are misleading or it has too few iterations."
            )


def _may_have_misled(records: pd.DataFrame, gradient: str) -> bool:
    """Whether some images survived the gradient, which did no better than the exact one under some attack and budget.

    A low cosine says that one of two gradients is poor, but not which.
    """
    for _, rows in records.groupby(["attack", "budget"]):
        accuracy = {name: surviving_share(own).mean() for name, own in rows.groupby("gradient")}
        if 0 < accuracy.get(gradient, 0) >= accuracy.get("exact", 0):
            return True
    return False


def _poor_gradients(cosines: pd.DataFrame, records: pd.DataFrame) -> Iterator[TableWarning]:
    for row in cosines[cosines.cosine < _LEAST_COSINE].itertuples():
        if _may_have_misled(records[records.purifier == row.purifier], row.gradient):
            text = (
                f"For {the_purifier(row.purifier)}, the {row.gradient} gradient has a cosine similarity of "
                f"{row.cosine:.3f} to the exact gradient, which is below {_LEAST_COSINE}. One of the two gradients is "
                "poor, and that can make the defence look more robust than it is. Use --attack auto."
            )
            yield TableWarning(text, where={"purifier": row.purifier, "gradient": row.gradient})


def _failed_checks(checks: pd.DataFrame) -> Iterator[TableWarning]:
    for (purifier, attack, gradient, budget), rows in checks[checks.result == "failed"].groupby(ROW, sort=False):
        name = _subject(purifier, attack, gradient)
        name += f" at budget {as_text(budget)}" if checks.budget.nunique() > 1 else ""
        checks_failed = f"{len(rows)} check{'s' * (len(rows) > 1)} ({', '.join(rows.check)})"
        failures = " ".join(CHECKS[row.check].failure.format(row.value) for row in rows.itertuples())
        if set(rows.check) != {"unbounded"}:
            failures += " (The margin is the logit of the true class minus the largest other logit.)"
        advice = (
            "Raise --iterations or --eot, or add an attack of your own" if gradient == RACED else "Use --attack auto"
        )
        yield TableWarning(
            f"{name} failed {checks_failed}, so the reported accuracy is likely too high. {failures} {advice}.",
            where=dict(zip(ROW, (purifier, attack, gradient, budget), strict=True)),
        )


def find_warnings(
    records: pd.DataFrame, tables: Tables, bare: Collection[str] = ("none",), precisions: Mapping[Any, str] = {}
) -> list[TableWarning]:
    """List the warnings that an evaluation's per-image records and its tables call for.

    `bare` names the rows that have no purifier. `precisions` maps a purifier, attack and gradient mode to the precision
    of the score model.
    """
    found: list[TableWarning] = []
    for (purifier, attack, gradient), rows in records.groupby(["purifier", "attack", "gradient"], sort=False):
        warnings = list(_attack_warnings(purifier, attack, gradient, rows))
        differentiates = purifier not in bare and mode_named(gradient).differentiates_purifier
        precision = precisions.get((purifier, attack, gradient), "float32")
        if differentiates and (warning := too_coarse(precision, "derivatives")):
            warnings.append(warning)
        found += [
            TableWarning(text, where={"purifier": purifier, "attack": attack, "gradient": gradient})
            for text in warnings
        ]
    for purifier, rows in records.groupby("purifier", sort=False):
        warnings = list(_near_chance(purifier, rows, is_bare=purifier in bare))
        for budget, at_budget in rows.groupby("budget"):
            subject = purifier if rows.budget.nunique() == 1 else f"{purifier} at budget {as_text(budget)}"
            warnings += _black_beats_white(subject, at_budget)
        found += [TableWarning(text, where={"purifier": purifier}) for text in warnings]
    if "evaluate_gradient" in tables:
        found += _poor_gradients(tables["evaluate_gradient"], records)
    return [*found, *_failed_checks(tables["evaluate_checks"])]
