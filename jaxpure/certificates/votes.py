"""The base classifier of denoised smoothing (Carlini et al. 2023), and counting its votes on the device."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpure.contracts.channels import for_score, grey_like
from jaxpure.devices.sharding import Sharded
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.noise import normal
from jaxpure.diffusion.schedule import clean_estimate, time_at
from jaxpure.inputs.scaling import scaled
from jaxpure.protocols import Images, Keys, Logits, Score, Sides, static

_MOST_STEPS = 16


def denoised(score: Score, noisy: Images, sigma: float) -> Images:
    """The clipped estimate of x₀ from images with noise of deviation `sigma`, both on the [0, 1] scale.

    The score is evaluated at the time s at which σ(s) / α(s) is exactly 2 `sigma`, which may lie between two levels.
    """
    squared_ratio = 4 * sigma**2
    x, s = (2 * for_score(score, noisy) - 1) / jnp.sqrt(1 + squared_ratio), time_at(jnp.log1p(squared_ratio))
    psi = score(x, s)
    zero_if_finite = 0 * psi  # Clipping would hide an infinite value.
    return grey_like(to_images(clean_estimate(x, psi, s)) + zero_if_finite, noisy)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BaseClassifier:
    """A one-step denoiser followed by the classifier. Without a `score`, the noisy image is classified, unclipped.

    `sides` is the classifier's input size. If the score model has another size, the denoised images are resized.
    """

    score: Score | None
    logits: Logits
    sigma: float
    classes: int = static()
    sides: Sides = static()

    def vote(self, x: Images, z: Images) -> Int[Array, " batch"]:
        """The class under the standard normal noise z, or `classes` where a value is not finite."""
        noisy = x + self.sigma * z
        image = noisy if self.score is None else denoised(self.score, noisy, self.sigma)
        logits = self.logits(scaled(image, self.sides))
        is_finite = jnp.isfinite(logits).all(1) & jnp.isfinite(image).all((1, 2, 3))
        return jnp.where(is_finite, logits.argmax(1), self.classes)


class VoteBatch(NamedTuple):
    """For each loop step and lane, an image's row and the index of its noise sample. A row past the last is padding."""

    rows: Int[np.ndarray, "steps lanes"]
    samples: Int[np.ndarray, "steps lanes"]


def vote_batches(
    first: Int[np.ndarray, " images"], counts: Int[np.ndarray, " images"], lanes: int, padding: int
) -> Iterator[tuple[int, VoteBatch]]:
    """Batch `counts` noise samples of each image, from index `first`. Yields each batch's real size and the batch."""
    ends, per_call = np.cumsum(counts), _MOST_STEPS * lanes
    for start in range(0, ends[-1], per_call):
        places = start + np.arange(per_call).reshape(_MOST_STEPS, lanes)
        rows = np.searchsorted(ends, places, side="right").clip(max=len(ends) - 1)
        samples = first[rows] + places - (ends - counts)[rows]
        rows = np.where(places < ends[-1], rows, padding)
        yield min(per_call, int(ends[-1]) - start), VoteBatch(rows.astype(np.int32), samples.astype(np.int32))


@functools.partial(Sharded, in_axes=(None, None, None, None, None, 1), out_axes=0)
def count_votes(
    base: BaseClassifier, keys: Keys, images: Images, stream: Array, steps: Array, batch: VoteBatch
) -> Int[Array, "devices images classes+1"]:
    """Count each device's votes per image in the batch's first `steps`. The last column counts non-finite results."""

    def step(index: Array, votes: Array) -> Array:
        rows = batch.rows[index]
        real = rows.clip(max=len(images) - 1)
        x = images[real]
        return votes.at[rows, base.vote(x, normal(keys[real], stream, batch.samples[index], x))].add(1, mode="drop")

    return jax.lax.fori_loop(0, steps, step, jnp.zeros((len(images), base.classes + 1), jnp.int32))[None]
