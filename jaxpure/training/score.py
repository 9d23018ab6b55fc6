"""Training a score model: the U-Net of Ho et al. 2020 predicts the noise at a uniformly drawn level."""

import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.schedule import at_level
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.protocols import Sides
from jaxpure.runs.progress import Meter
from jaxpure.training.adam import Task, train_with_adam
from jaxpure.training.batches import may_be_mirrored, mirrored, training_data
from jaxpure.training.settings import ScoreTraining


def score_config(sides: Sides, width: int, blocks: int, channels: int = 3) -> DDPMConfig:
    """The layout of ddpm-cifar10 at any width, with attention on the first halving of 16x16 or less."""
    image_size, halvings = max(sides), 3 if math.gcd(*sides) % 8 == 0 else 2
    attention = tuple(level for level in range(1, halvings + 1) if image_size >> level <= 16)[:1]
    widths = (width, *[2 * width] * halvings)
    return DDPMConfig(
        image_size, channels, widths=widths, blocks=blocks, attention_levels=attention, groups=math.gcd(32, width // 4)
    )


def noise_prediction_loss(network: DDPM, batch: tuple[Array, Array, Array]) -> Array:
    """The mean squared error of the predicted noise, for a batch of clean states, noise levels and noise."""
    images, levels, noise = batch
    predicted = network(at_level(images, levels[:, None, None, None], noise), network.timestep(levels / STEPS))
    return jnp.square(predicted - noise).mean()


def train_score(settings: ScoreTraining, folder: Path, meter: Meter) -> None:
    """Minimise the mean squared error of the predicted noise, under flips of colour images."""
    data = training_data(settings, settings.size, size_multiple=4)
    config = score_config(data.sides, settings.width, settings.blocks, data.channels)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images = 2 * data[rows].floats() - 1
        images = mirrored(images, rng) if may_be_mirrored(data) else images
        return images, rng.integers(1, STEPS + 1, len(rows)), rng.standard_normal(images.shape, np.float32)

    train_with_adam(
        lambda: Task(DDPM(config, nnx.Rngs(settings.seed)), noise_prediction_loss, draw),
        config,
        data,
        settings,
        folder,
        meter,
    )
