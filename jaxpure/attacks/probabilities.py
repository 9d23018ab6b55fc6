"""Classifiers that return probabilities. A softmax flattens every loss, and its logarithm undoes that."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpure.errors import InputError
from jaxpure.protocols import Images, Logits

_SMALLEST = 1e-30
"""The logarithm's derivative at a smaller probability would overflow float32 in the backward pass."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogProbabilities:
    """The logarithm of a classifier's probabilities, which equals its logits up to a shift."""

    classify: Logits

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        return jnp.log(jnp.maximum(self.classify(x).astype(jnp.float32), _SMALLEST))


def like_probabilities(outputs: Float[np.ndarray, "*batch classes"]) -> Bool[np.ndarray, "*batch"]:
    """Whether each output is non-negative and sums to 1, to the rounding of half precision."""
    outputs = np.asarray(outputs, np.float32)
    return (outputs >= 0).all(-1) & np.isclose(outputs.sum(-1), 1, atol=4e-3)


def refuse_saturated(probabilities: Float[np.ndarray, "images classes"]) -> None:
    """Refuse a classifier that gives all classes but one a probability of 0 on some image."""
    if count := int((np.sort(np.asarray(probabilities, np.float32))[:, -2] <= _SMALLEST).sum()):
        raise InputError(
            f"The classifier returns probabilities that round to 0 and 1 on {count:,} of {len(probabilities):,} "
            "images. These outputs give an attack no direction to follow, so the robust accuracy would be "
            "overestimated. Remove the classifier's softmax, so that it returns logits."
        )
