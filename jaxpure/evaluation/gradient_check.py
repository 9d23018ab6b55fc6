"""Comparing an approximate gradient of the cross-entropy with the exact one, at clean images and the same keys."""

import functools
import logging

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import finite
from jaxpure.data.dataset import Dataset
from jaxpure.devices.memory import out_of_memory
from jaxpure.devices.sharding import Sharded
from jaxpure.diffusion.noise import image_keys, norms
from jaxpure.evaluation.combinations import the_purifier
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.trials import why_not_differentiable
from jaxpure.protocols import Images, Keys

_log = logging.getLogger("jaxpure")


@functools.partial(Sharded, in_axes=(None, 0, 0, 0), out_axes=0)
def _loss_gradient(defence: Defence, keys: Keys, x: Images, labels: Array) -> Images:
    return defence.gradient(keys, x, Draws(1, 1), lambda logits: cross_entropy(logits, labels)).mean


def _gradient(defence: Defence, seed: int, data: Dataset) -> Images:
    return _loss_gradient(defence, image_keys(seed, data.ids), data.floats(), data.labels)


def adjoint_records(plan: AttackPlan, data: Dataset) -> pd.DataFrame:
    """A row per image, with the adjoint's relative error and its share of correct signs."""
    exact, adjoint = (_gradient(defence, plan.combination.seed, data) for defence in (plan.defence, plan.view))
    errors = {
        "error": norms(adjoint - exact) / norms(exact),
        "same_sign": (np.sign(adjoint) == np.sign(exact)).mean((1, 2, 3)),
    }
    return pd.DataFrame(plan.combination._asdict() | {"image": data.ids} | jax.device_get(errors))


def _cosine(plan: AttackPlan, image: Dataset) -> float:
    """The cosine of the two gradients, in float64, since a confident classifier's gradient is too small to square."""
    exact = np.asarray(_gradient(plan.defence, plan.combination.seed, image), np.float64)
    if not (np.isfinite(exact).all() and exact.any()):
        return np.nan
    approximate = np.asarray(finite(_gradient(plan.view, plan.combination.seed, image)), np.float64)
    lengths = np.linalg.norm(exact) * np.linalg.norm(approximate)
    return float(np.vdot(exact, approximate) / lengths) if lengths else 0.0


def _cosines(plan: AttackPlan, data: Dataset) -> list[float] | float:
    """Compute the cosines one image at a time, since a mode may have been chosen for the memory that it saves."""
    if why_not_differentiable(plan.defence.purify, data.image_shape):
        return np.nan
    try:
        return [_cosine(plan, data[row : row + 1]) for row in range(len(data))]
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not out_of_memory(error):
            raise
    _log.warning(
        "The exact gradient of %s does not fit in the device's memory, so its cosine similarity to the "
        "approximate gradient is not reported.",
        the_purifier(plan.combination.purifier),
    )
    return np.nan


def cosine_records(plan: AttackPlan, data: Dataset) -> pd.DataFrame:
    """A row per image. The cosine is NaN where the exact gradient is zero, or does not exist."""
    return pd.DataFrame(plan.combination._asdict() | {"image": data.ids, "cosine": _cosines(plan, data)})
