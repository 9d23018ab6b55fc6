"""A linear classifier, for which the robust accuracy has a closed form, and defences that only look robust."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from tests import support

WEIGHTS = np.random.default_rng(2).normal(size=(support.N, 5)).astype(np.float32)
X = np.round(support.images(16) * 255) / np.float32(255)


def logits(x):
    return (x - 0.5).reshape(len(x), -1) @ WEIGHTS


def two_logits(x):
    return logits(x)[:, :2]


def distances(x, norm="linf", classes=5):
    """The labels, and the smallest perturbation that changes each."""
    scores, weights = logits(x)[:, :classes], WEIGHTS.T[:classes]
    labels, gaps = scores.argmax(1), scores.max(1, keepdims=True) - scores
    lengths = np.linalg.norm(weights[labels][:, None] - weights, 1 if norm == "linf" else 2, axis=-1)
    return labels, np.where(gaps > 0, gaps / np.maximum(lengths, 1e-9), np.inf).min(1)


LABELS, DISTANCES = distances(X)


def gaussian(deviation):
    return lambda keys, x: x + deviation * jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)


def accuracy_under_noise(x, deviation, budget, norm="linf"):
    """Each image's accuracy under the optimal attack on `two_logits` behind `gaussian(deviation)`."""
    difference = WEIGHTS[:, 0] - WEIGHTS[:, 1]
    dual = np.linalg.norm(difference, 1 if norm == "linf" else 2)
    return stats.norm.cdf((distances(x, norm, 2)[1] - budget) * dual / (deviation * np.linalg.norm(difference)))


def rounded(keys, x):
    return jnp.round(x * 255) / 255


def partly_detached(keys, x):
    """The identity, whose gradient is that of the mean colour alone."""
    mean = x.mean((1, 2), keepdims=True)
    return jax.lax.stop_gradient(x - mean) + mean


def rippled(keys, x):
    return x + 1e-5 * jnp.sin(3e7 * x)


def mirrored(x):
    return x[:, ::-1, ::-1, ::-1]


def mirrored_and_rounded(keys, x):
    return rounded(keys, mirrored(x))


def mirrored_through_a_table(keys, x):
    return (jnp.arange(256) / 255)[(mirrored(x) * 255 + 0.5).astype(jnp.int32)]


def mirrored_on_the_host(keys, x):
    """A callback has no derivative, and hides what it costs."""
    return jax.pure_callback(mirrored, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential")


def robust(result):
    """The robust accuracy of each row, under the mean scoring."""
    return list(result.table.query("scoring == 'mean'").robust)
