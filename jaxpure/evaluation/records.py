"""The records of a finished attack on one chunk of images."""

import functools
import math

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.losses import cross_entropy
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import image_keys, norms
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.cost import attack_calls
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.scoring import Predictions
from jaxpure.protocols import Images, Keys
from jaxpure.purifiers.cost import all_calls, modelled_ratio, parameters
from jaxpure.sharding import Sharded


def image_records(
    plan: AttackPlan, data: Dataset, progress: AttackProgress, clean: Predictions, robust: Predictions
) -> pd.DataFrame:
    """A row per image, with the predicted class on each draw."""
    search = plan.stages[0].search
    stage_names = np.array([*(stage.name for stage in plan.stages), ""])
    like_probabilities = (clean.logits >= 0).all(-1) & np.isclose(clean.logits.sum(-1), 1, atol=1e-3)
    columns = {
        "norm": search.ball.norm,
        "budget": search.ball.budget,
        "iterations": search.iterations,
        "eot": search.draws.count,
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
    per_gradient = modelled_ratio(purify, parameters(plan.defence.classify), plan.stages[0].search.draws.count)
    gradients = progress.gradients.sum()
    columns = {
        "images": images,
        "attack_seconds": spent.seconds,
        "defence_seconds": robust.seconds / robust.purifications * images,
        "attack_calls": attack_calls(plan, spent, all_calls),
        "defence_calls": all_calls(purify) * images,
        "classifier_calls": 2 * spent.gradients + spent.forwards + spent.selections,
        "modelled_ratio": per_gradient * gradients if plan.adaptive and gradients else math.nan,
    }
    return pd.DataFrame([plan.combination._asdict() | columns])


@functools.partial(Sharded, in_axes=(None, 0, 0, 0), out_axes=0)
def _loss_gradient(defence: Defence, keys: Keys, x: Images, labels: Array) -> Images:
    return defence.gradient(keys, x, Draws(1, 1), lambda logits: cross_entropy(logits, labels)).mean


def adjoint_records(plan: AttackPlan, data: Dataset) -> pd.DataFrame:
    """The adjoint against the exact gradient of the cross-entropy, at the clean images and under the same noise."""
    inputs = (image_keys(plan.options.seed, data.ids), data.floats(), data.labels)
    exact, adjoint = _loss_gradient(plan.defence, *inputs), _loss_gradient(plan.view, *inputs)
    errors = {
        "error": norms(adjoint - exact) / norms(exact),
        "same_sign": (np.sign(adjoint) == np.sign(exact)).mean((1, 2, 3)),
    }
    return pd.DataFrame(plan.combination._asdict() | {"image": data.ids} | jax.device_get(errors))
