"""Training DISCO's network: on attacked images for `disco`, `oap` and `oap-guided`, and on noise for `adp`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.schedule import at_level
from jaxpure.models.restorer import PALETTE_SIDE, Restorer, RestorerConfig
from jaxpure.training.recipe import OnStep, Recipe, mirrored

_ADP_LEVELS = 232


def _palettes(data: Dataset, seed: int) -> Array:
    """One seeded image of each class."""
    order = np.random.default_rng([seed, 2]).permutation(len(data))
    chosen = data[order[np.unique(data.require_labels()[order], return_index=True)[1]]].floats()
    return jax.image.resize(chosen, (len(chosen), PALETTE_SIDE, PALETTE_SIDE, 3), "nearest")


def _restoring_loss(network: Restorer, batch: tuple[Array, Array, Array, Array]) -> Array:
    inputs, targets, levels, noise = batch
    return jnp.abs(network(at_level(inputs, levels[:, None, None, None], noise)) - targets).mean()


def train_restorer(
    config: RestorerConfig,
    pairs: tuple[UInt8[np.ndarray, "n h w 3"], UInt8[np.ndarray, "n h w 3"]],
    data: Dataset,
    horizon: int,
    recipe: Recipe,
    folder: Path,
    on_step: OnStep,
) -> Restorer:
    """L1 from input to target, under flips and transposes. Inputs are noised to a level from 0 to `horizon`."""

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        both = np.concatenate([side[rows] for side in pairs], axis=3) / np.float32(127.5) - 1
        both = mirrored(mirrored(both, rng).swapaxes(1, 2), rng)
        both = np.where(rng.random(len(rows))[:, None, None, None] < 0.5, both.swapaxes(1, 2), both)
        inputs, targets = np.split(both, 2, axis=3)
        return inputs, targets, rng.integers(0, horizon + 1, len(rows)), rng.standard_normal(inputs.shape, np.float32)

    network = Restorer(config, nnx.Rngs(recipe.seed))
    network.start_as_identity()
    if network.palettes is not None:
        network.palettes.set_value(_palettes(data, recipe.seed))
    return recipe.fit(network, _restoring_loss, draw, len(data), folder, on_step)


def _denoising_loss(network: Restorer, batch: tuple[Array, Array]) -> Array:
    noisy, noise = batch
    return 0.5 * jnp.square(network(2 * noisy - 1) + noise).mean()


def train_adp(
    config: RestorerConfig, data: Dataset, noise: float, recipe: Recipe, folder: Path, on_step: OnStep
) -> Restorer:
    """Predict minus the unit noise, untold of its level: one of 232 from `noise` down to 0.01."""
    levels = np.geomspace(noise, 0.01, _ADP_LEVELS, dtype=np.float32)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        images = mirrored(data[rows].floats(), rng)
        z = rng.standard_normal(images.shape, np.float32)
        return images + rng.choice(levels, (len(rows), 1, 1, 1)) * z, z

    return recipe.fit(Restorer(config, nnx.Rngs(recipe.seed)), _denoising_loss, draw, len(data), folder, on_step)
