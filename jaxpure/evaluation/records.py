"""The records of a finished attack on one chunk of images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.catalogue import Order
from jaxpure.attacks.probabilities import like_probabilities
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_progress import AttackProgress, HostImages, Spent
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.cost import attack_calls, classifier_calls, forward_calls
from jaxpure.evaluation.image_scores import scores
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.scoring import Predictions
from jaxpure.evaluation.selection import SELECTION_DRAWS, Selector
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import ChecksStride
from jaxpure.purifiers.cost import all_calls, modelled_ratio, parameters
from jaxpure.threats.host import on_host


def image_records(
    plan: AttackPlan, data: Dataset, progress: AttackProgress, clean: Predictions, robust: Predictions
) -> pd.DataFrame:
    """A row per image, with the predicted class on each noise sample."""
    purify, is_ours, target = plan.defence.purify, not plan.attack.outside, plan.options.target
    decisive = data.require_labels() if target is None else np.full(len(data), target)
    survives, clean_survives = (
        scores(each.logits.argmax(-1).T, decisive)["majority"] == (target is None) for each in (robust, clean)
    )
    columns = {
        "norm": plan.threat.norm,
        "iterations": plan.iterations if is_ours else math.nan,
        "eot": plan.eot if is_ours else math.nan,
        "draws": plan.draws,
        "random": plan.random,
        "classes": plan.classes,
        "image": data.ids,
        "label": data.labels,
        "clean": list(clean.logits.argmax(-1).T),
        "robust": list(robust.logits.argmax(-1).T),
        "clean_ensemble": clean.logits.mean(0).argmax(-1),
        "robust_ensemble": robust.logits.mean(0).argmax(-1),
        "distance": on_host(plan.threat.distance, data.floats(), progress.points),
        "broken_by": plan.procedure.broken_by(progress, survives, clean_survives),
        "gradients": progress.gradients,
        "zero_gradients": progress.zero_gradients,
        "not_finite_gradients": progress.not_finite_gradients,
        "outside": (clean.outside | robust.outside) & getattr(purify, "clips", True),
        "probabilities": like_probabilities(clean.logits).all(0),
        "stride_warning": (purify.stride_warning or "") if isinstance(purify, ChecksStride) else "",
        "projected": False if progress.projected is None else progress.projected,
    }
    columns |= {} if target is None else {"target": target}
    columns |= {"known_noise": True} if plan.options.known_noise else {}
    return pd.DataFrame(plan.combination._asdict() | columns)


def curve_records(plan: AttackPlan, progress: AttackProgress) -> pd.DataFrame:
    """A row per recorded iteration, counted through all stages."""
    columns = {"iteration": plan.procedure.curve_iterations(), "right": progress.curve, "images": len(progress.ids)}
    return pd.DataFrame(plan.combination._asdict() | columns)


def cost_records(plan: AttackPlan, progress: AttackProgress, robust: Predictions, check_calls: float) -> pd.DataFrame:
    """One row with the attack's time and calls, summed over the images."""
    purify, spent, images = plan.defence.purify, progress.spent, len(progress.ids)
    gradients = progress.gradients.sum()
    is_modelled = plan.adaptive and gradients and spent.gradients_by_stage is None
    is_modelled = is_modelled and plan.attack.order is not Order.UNRATED_RESTARTS
    columns = {
        "images": images,
        "attack_seconds": math.nan if isinstance(plan.attack.outside, AttackedFile) else spent.seconds,
        "defence_seconds": robust.seconds / robust.purifications * images,
        "attack_calls": attack_calls(plan, spent, all_calls),
        "defence_calls": forward_calls(plan.defence, all_calls) * images,
        "classifier_calls": classifier_calls(plan, spent),
        "modelled_ratio": math.nan,
        "check_calls": check_calls,
    }
    if is_modelled:
        columns["modelled_ratio"] = gradients * modelled_ratio(purify, parameters(plan.defence.classify), plan.eot)
    if plan.attack.outside:  # Its calls are not seen.
        columns |= dict.fromkeys(("attack_calls", "classifier_calls"), math.nan)
    return pd.DataFrame([plan.combination._asdict() | columns])


def picture_records(
    plan: AttackPlan, data: Dataset, attacked: HostImages, robust: Predictions, class_names: Sequence[str]
) -> pd.DataFrame:
    """A row for each image in the figure: its clean, attacked and purified versions, flattened, with their classes."""
    count = len(robust.purified)
    attacked, labels = attacked[:count], data.require_labels()[:count]
    stages = {
        "clean": (data.floats()[:count], labels),
        "attacked": (attacked, predict_all(plan.defence.classify, attacked, data.ids[:count])),
        "purified": (robust.purified, robust.logits[0, :count].argmax(-1)),
    }
    columns: dict[str, Any] = {"image": data.ids[:count]}
    for stage, (images, classes) in stages.items():
        columns[stage] = list(to_bytes(images).reshape(count, -1))
        columns[f"{stage}_class"], columns[f"{stage}_name"] = classes, [class_names[each] for each in classes]
    return pd.DataFrame(plan.combination._asdict() | columns)


def rating_records(
    plan: AttackPlan, combination: Combination, data: Dataset, images: HostImages, spent: Spent
) -> pd.DataFrame:
    """Evaluate the `combination`'s images on the plan's defence, with the same selection samples for every attack.

    On a random defence, these results choose each image's strongest attack for the worst case. Choosing by the lowest
    score instead would favour the attack that was lucky on the scoring's noise. A purifier's only attack is not
    evaluated in this way.
    """
    selector = Selector(plan.scorer(len(data), SELECTION_DRAWS), plan.options.target, stream=Stream.WORST_CASE)
    rating = selector.rate(data.ids, images, data.require_labels(), spent)
    columns = {"image": data.ids, "standing": rating.correct, "margin": rating.margins.mean(0)}
    return pd.DataFrame(combination._asdict() | columns)
