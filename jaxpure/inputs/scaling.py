"""Scaling images for a model that expects a different size."""

import dataclasses
import math

import jax
import numpy as np

from jaxpure.protocols import Images, Logits, Sides, static


def scaled(x: Images, sides: Sides) -> Images:
    """Scale bicubically, with antialiasing, as PyTorch's `interpolate(mode="bicubic", antialias=True)` does."""
    return x if x.shape[1:3] == sides else jax.image.resize(x, (len(x), *sides, x.shape[3]), "cubic")


def largest_gain(before: Sides, after: Sides) -> float:
    """The largest factor by which `scaled` multiplies the L2 norm of a perturbation: its operator norm."""
    matrices = (
        np.asarray(jax.image.resize(np.eye(old, dtype=np.float32), (new, old), "cubic"), np.float64)
        for old, new in zip(before, after, strict=True)
        if old != new
    )
    return math.prod(float(np.linalg.norm(matrix, 2)) for matrix in matrices)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScalingClassifier:
    """A classifier that first scales its images to the `sides` that its `logits` function expects."""

    logits: Logits
    sides: Sides = static()

    def __call__(self, x: Images) -> jax.Array:
        return self.logits(scaled(x, self.sides))
