"""The records of a finished attack on one chunk of images."""

import math

import numpy as np
import pandas as pd

from jaxpure.data.dataset import Dataset
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.cost import attack_calls
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.scoring import Predictions
from jaxpure.protocols import ChecksStride
from jaxpure.purifiers.cost import all_calls, modelled_ratio, parameters


def image_records(
    plan: AttackPlan, data: Dataset, progress: AttackProgress, clean: Predictions, robust: Predictions
) -> pd.DataFrame:
    """A row per image, with the predicted class on each draw."""
    search, purify = plan.stages[0].search, plan.defence.purify
    stage_names = np.array([*(stage.name for stage in plan.stages), ""])
    like_probabilities = (clean.logits >= 0).all(-1) & np.isclose(clean.logits.sum(-1), 1, atol=1e-3)
    columns = {
        "norm": search.ball.norm,
        "budget": search.ball.budget,
        "iterations": plan.iterations,
        "eot": plan.eot,
        "draws": plan.options.draws,
        "random": plan.random,
        "classes": plan.classes,
        "image": data.ids,
        "label": data.labels,
        "clean": list(clean.logits.argmax(-1).T),
        "robust": list(robust.logits.argmax(-1).T),
        "distance": np.asarray(search.ball.length(progress.images - data.floats())),
        "broken_by": stage_names[progress.broken_by],
        "gradients": progress.gradients,
        "zero_gradients": progress.zero_gradients,
        "not_finite_gradients": progress.not_finite_gradients,
        "outside": clean.outside | robust.outside,
        "probabilities": like_probabilities.all(0),
        "stride_warning": (purify.stride_warning or "") if isinstance(purify, ChecksStride) else "",
    }
    return pd.DataFrame(plan.combination._asdict() | columns)


def curve_records(plan: AttackPlan, progress: AttackProgress) -> pd.DataFrame:
    """A row per recorded iteration, counted through all stages."""
    iterations, start = [], 0
    for stage in plan.stages:
        iterations.append(start + stage.search.curve_at.astype(np.int64))
        start += stage.search.last_seen + 1
    columns = {"iteration": np.concatenate(iterations), "right": progress.curve, "images": len(progress.ids)}
    return pd.DataFrame(plan.combination._asdict() | columns)


def cost_records(plan: AttackPlan, progress: AttackProgress, robust: Predictions) -> pd.DataFrame:
    """One row, of totals over the images."""
    purify, spent, images = plan.defence.purify, progress.spent, len(progress.ids)
    per_gradient = modelled_ratio(purify, parameters(plan.defence.classify), plan.eot)
    gradients = progress.gradients.sum()
    is_modelled = plan.adaptive and gradients and not plan.attack.relay
    columns = {
        "images": images,
        "attack_seconds": spent.seconds,
        "defence_seconds": robust.seconds / robust.purifications * images,
        "attack_calls": attack_calls(plan, spent, all_calls),
        "defence_calls": all_calls(purify) * images,
        "classifier_calls": 2 * spent.gradients + spent.forwards + spent.selections,
        "modelled_ratio": per_gradient * gradients if is_modelled else math.nan,
    }
    return pd.DataFrame([plan.combination._asdict() | columns])
