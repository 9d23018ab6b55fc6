"""Training the small classifier: cross-entropy, flips and shifts, and Muon on the convolutions."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from jaxpure.checkpoints.store import Model
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.models.convnet import ConvNet, ConvNetConfig
from jaxpure.training.folder import trained_in
from jaxpure.training.loop import fit
from jaxpure.training.recipe import rows_at

_MEAN, _STD = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
_SHIFT = 2


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What fixes a training run, besides its data."""

    epochs: int = 18
    batch: int = 125
    learning_rate: float = 0.03
    seed: int = 0


def _batch(data: Dataset, recipe: Recipe, step: int) -> tuple[np.ndarray, np.ndarray]:
    epoch, chosen = step // (len(data) // recipe.batch), data[rows_at(step, len(data), recipe.batch, recipe.seed)]
    size = chosen.image_size
    padded = np.pad(chosen.floats(), ((0, 0), (_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)), "reflect")
    corners = np.random.default_rng([recipe.seed, 1, step]).integers(0, 2 * _SHIFT + 1, (recipe.batch, 2))
    images = np.stack([x[i : i + size, j : j + size] for x, (i, j) in zip(padded, corners, strict=True)])
    # Each image is mirrored in every second epoch, which covers both views sooner than a coin does.
    mirrored = (chosen.ids + epoch) % 2 == 1
    images[mirrored] = images[mirrored, :, ::-1]
    return (images - np.array(_MEAN, np.float32)) / np.array(_STD, np.float32), chosen.require_labels()


def _loss(network: ConvNet, batch: tuple[Array, Array]) -> Array:
    images, labels = batch
    targets = optax.smooth_labels(jax.nn.one_hot(labels, network.config.classes), 0.1)
    return optax.softmax_cross_entropy(network(images), targets).mean()


def _optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    warm_up = steps // 20
    rising = optax.linear_schedule(0, recipe.learning_rate, warm_up)
    falling = optax.linear_schedule(recipe.learning_rate, 0, steps - warm_up)
    kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return optax.contrib.muon(
        optax.join_schedules([rising, falling], [warm_up]),
        beta=0.9,
        weight_decay=0.1,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(lambda p: kernel if p.ndim == 4 else None, tree),
    )


def training_steps(data: Dataset, recipe: Recipe) -> int:
    """The number of updates, refusing a recipe or data that cannot be trained on."""
    if recipe.epochs < 1 or not 1 <= recipe.batch <= len(data) or recipe.seed < 0:
        raise InputError(f"Training needs --epochs of 1 or more, a --batch from 1 to {len(data)} and a --seed from 0.")
    if data.image_size % 8:
        raise InputError(f"The classifier needs an image size that 8 divides, not {data.image_size}.")
    data.require_labels()
    return recipe.epochs * (len(data) // recipe.batch)


def train_classifier(data: Dataset, recipe: Recipe, folder: Path, on_step: Callable[[int, float], None]) -> Model:
    """Train into `folder`, or go on from what it holds. The finished model is `folder / "model"`."""
    steps = training_steps(data, recipe)

    def train() -> Model:
        config = ConvNetConfig(classes=int(data.require_labels().max()) + 1, image_size=data.image_size)
        network = fit(
            ConvNet(config, nnx.Rngs(recipe.seed)),
            _loss,
            _optimizer(recipe, steps),
            lambda step: _batch(data, recipe, step),
            steps=steps,
            folder=folder,
            save_every=steps // recipe.epochs,
            on_step=on_step,
        )
        return Model(network, _MEAN, _STD)

    return trained_in(folder, dataclasses.asdict(recipe), data, train)
