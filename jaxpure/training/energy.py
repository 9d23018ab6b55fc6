"""Training an energy-based model by persistent contrastive divergence."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxpure.checkpoints.model import Model
from jaxpure.diffusion.noise import image_keys
from jaxpure.models.energy import Energy, EnergyConfig
from jaxpure.purifiers.ebm import TAU, langevin
from jaxpure.runs.progress import Meter
from jaxpure.settings import require
from jaxpure.training.adam import Task, train_with_adam
from jaxpure.training.batches import training_data
from jaxpure.training.settings import EnergyTraining

_DATA_NOISE = 0.02


class _WithBank(nnx.Module):
    """An energy with its bank of persistent chains, so that the training's checkpoints include the chains."""

    def __init__(self, energy: Energy, bank: Array) -> None:
        self.energy, self.bank = energy, nnx.Variable(bank)


def train_energy(settings: EnergyTraining, folder: Path, meter: Meter) -> None:
    """Lower U on the data and raise it on a bank of chains, which start at the training images."""
    data = training_data(settings, settings.size, size_multiple=4)
    require(data.image_size >= 8, "The image size for an energy-based model", data.image_size, "at least 8")
    require(len(set(data.sides)) == 1, "The images for an energy-based model", data.sides, "square")
    config = EnergyConfig(width=settings.width, image_size=data.image_size, channels=data.channels)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images = 2 * data[rows].floats() - 1
        positives = images + _DATA_NOISE * rng.standard_normal(images.shape, np.float32)
        return positives, rng.choice(len(data), len(rows), replace=False), rng.integers(2**31, size=len(rows))

    def loss(model: _WithBank, batch: tuple[Array, Array, Array]) -> Array:
        positives, chains, addresses = batch
        bank, frozen = model.bank.get_value(), jax.lax.stop_gradient(model.energy)
        negatives = langevin(frozen, image_keys(settings.seed, addresses), bank[chains], settings.langevin_steps)
        model.bank.set_value(bank.at[chains].set(negatives))
        return (model.energy(positives).mean() - model.energy(negatives).mean()) / (TAU**2 / 2)

    def start() -> Task:
        model = _WithBank(Energy(config, nnx.Rngs(settings.seed)), jnp.asarray(2 * data.floats() - 1))
        return Task(model, loss, draw, saved=lambda trained: Model(trained.energy))

    train_with_adam(start, config, data, settings, folder, meter, langevin_steps=settings.langevin_steps)
