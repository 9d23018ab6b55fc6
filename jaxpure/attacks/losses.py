"""The losses that attacks maximise. Logits may have leading axes of EOT samples."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Scores = Float[Array, "*draws batch classes"]
Classes = Int[Array, " batch"]
Values = Float[Array, "*draws batch"]

DLR_CLASSES, TARGETED_DLR_CLASSES = 3, 4
"""The fewest classes that the denominators of the two difference-of-logits ratios need."""
_USUAL_SPREAD = 25


class Loss(enum.IntEnum):
    """The losses that `objective` can compute."""

    CROSS_ENTROPY = 0
    DLR = 1
    TARGETED_DLR = 2
    SCALED_MARGIN = 3
    """The margin loss over the targeted DLR's denominator. Unlike DLR, it is not flat where the label ranks third."""
    MARGIN = 4


def _one_hot(logits: Scores, classes: Classes) -> Array:
    return jnp.arange(logits.shape[-1]) == classes[:, None]


def logit_of(logits: Scores, classes: Classes) -> Values:
    """Each image's logit for one class."""
    return logits.sum(-1, where=_one_hot(logits, classes))


def cross_entropy(logits: Scores, labels: Classes) -> Values:
    """The cross-entropy of the logits' softmax against the labels."""
    return -logit_of(jax.nn.log_softmax(logits), labels)


def margin_loss(logits: Scores, labels: Classes) -> Values:
    """The negative margin: the largest other logit minus the label's. It is above 0 if the image is misclassified."""
    return logits.max(-1, where=~_one_hot(logits, labels), initial=-jnp.inf) - logit_of(logits, labels)


def log_odds_against(logits: Scores, labels: Classes) -> Values:
    """log((1 - p) / p) for the label's probability p. It rises with the cross-entropy, and never saturates."""
    return jax.nn.logsumexp(logits, -1, where=~_one_hot(logits, labels)) - logit_of(logits, labels)


def soft_margin_loss(logits: Scores, labels: Classes, spread: float = _USUAL_SPREAD, most: float = jnp.inf) -> Values:
    """`log_odds_against` at the temperature that gives the logits this `spread`, so their scale has no effect.

    `most` caps the temperature. At the default spread it is about 1 for a classifier trained on the cross-entropy.
    """
    own_spread = jax.lax.stop_gradient(logits.max(-1) - logits.min(-1))
    temperature = jnp.where(own_spread > 0, jnp.minimum(own_spread / spread, most), 1)
    return temperature * log_odds_against(logits / temperature[..., None], labels)


def objective(loss: Int[Array, ""] | int, logits: Scores, labels: Classes, targets: Classes) -> Values:
    """Compute one `Loss`. The choice is a traced argument, so that all losses share one compiled program.

    The difference-of-logits ratios are left unscaled if there are too few classes for their denominators.
    """
    classes = logits.shape[-1]
    top = jax.lax.top_k(logits, min(4, classes))[0]
    dlr_scale = top[..., 0] - top[..., 2] + 1e-12 if classes >= DLR_CLASSES else 1
    targeted_scale = top[..., 0] - top[..., 2:].mean(-1) + 1e-12 if classes >= TARGETED_DLR_CLASSES else 1
    toward = logit_of(logits, targets) - logit_of(logits, labels)
    margin = margin_loss(logits, labels)
    ratios = [margin / dlr_scale, toward / targeted_scale, margin / targeted_scale]
    return jnp.stack([cross_entropy(logits, labels), *ratios, margin])[loss]
