"""Training DISCO's network: on attacked images for `disco`, `oap` and `oap-guided`, and on noise for `adp`."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import Model
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.schedule import at_level
from jaxpure.errors import InputError
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.models.restorer import PALETTE_SIDE, Restorer, RestorerConfig
from jaxpure.protocols import Logits
from jaxpure.runs.progress import Meter
from jaxpure.training.adam import OF_ADAM, Task, train_with_adam
from jaxpure.training.attacked_classifier import classifier_and_data, recorded_identity
from jaxpure.training.batches import may_be_mirrored, mirrored, training_data
from jaxpure.training.pairs import Pairs, make_pairs
from jaxpure.training.settings import ADPTraining, DiscoTraining

_ADP_LEVELS = 232
_OF_PAIRS = ("budget", "iterations", "opposite_steps", "horizon")
_BEYOND_THE_PAPERS = ("stretch", "logit_weight")
"""The settings that a folder records only where they are used."""
_RECORDED = (*_OF_PAIRS, *_BEYOND_THE_PAPERS, *OF_ADAM, "width", "blocks", "hidden", "purpose")


def palettes_of(data: Dataset, seed: int) -> Float[Array, "classes side side c"]:
    """Choose one seeded image of each class, resized to a palette."""
    order = np.random.default_rng([seed, 2]).permutation(len(data))
    chosen = data[order[np.unique(data.require_labels()[order], return_index=True)[1]]].floats()
    return jax.image.resize(chosen, (len(chosen), PALETTE_SIDE, PALETTE_SIDE, data.channels), "nearest")


def _restoring_loss(
    logits: Logits | None, logit_weight: float, network: Restorer, batch: tuple[Array, Array, Array, Array]
) -> Array:
    """The L1 error in the pixels, and in the classifier's logits as in Liao et al. 2018."""
    inputs, targets, levels, noise = batch
    restored = network(at_level(inputs, levels[:, None, None, None], noise))
    loss = jnp.abs(restored - targets).mean()
    if logits is None:
        return loss
    return loss + logit_weight * jnp.abs(logits(to_images(restored)) - logits(to_images(targets))).mean()


def _turned(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Flip and transpose each image at random."""
    images = mirrored(mirrored(images, rng).swapaxes(1, 2), rng)
    if images.shape[1] != images.shape[2]:  # A batch has one shape, so only square ones are transposed one by one.
        return images.swapaxes(1, 2)
    return np.where(rng.random(len(images))[:, None, None, None] < 0.5, images.swapaxes(1, 2), images)


def _draw_pairs(
    pairs: Pairs, data: Dataset, settings: DiscoTraining, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    inputs, targets = (side[rows] / np.float32(127.5) - 1 for side in pairs)
    if settings.stretch > 1:
        clean, factors = 2 * data[rows].floats() - 1, rng.uniform(1, settings.stretch, (len(rows), 1, 1, 1))
        inputs = (clean + factors.astype(np.float32) * (inputs - clean)).clip(-1, 1)
    both = np.concatenate([inputs, targets], axis=3)
    if not settings.logit_weight:
        both = _turned(both, rng)
    elif may_be_mirrored(data):  # The logits of a rotated image do not reflect its class.
        both = mirrored(both, rng)
    inputs, targets = np.split(both, 2, axis=3)
    levels = rng.integers(0, settings.horizon + 1, len(rows))
    return inputs, targets, levels, rng.standard_normal(inputs.shape, np.float32)


def _earlier_model(source: str, config: RestorerConfig) -> Model:
    """The model to start from. It may have been trained for another purpose, and on images of another size."""
    model = open_model(source)
    if not isinstance(model.network, Restorer) or model.role == "adp":
        raise InputError(
            f"--start-from needs a network that was trained for disco, oap or oap-guided, but the network in {source} "
            f"is of another kind ({model.role})."
        )
    for name in ("width", "blocks", "hidden", "channels"):
        if (own := getattr(model.network.config, name)) != (wanted := getattr(config, name)):
            raise InputError(
                f"The network of {source} has {name} = {own}, but the network to train has {name} = {wanted}. "
                "--start-from needs a network of the same size."
            )
    return model


def train_restorer(settings: DiscoTraining, folder: Path, meter: Meter) -> None:
    """Minimise the L1 error to the targets, from inputs noised up to the horizon."""
    classifier, logits, data = classifier_and_data(settings, folder, _RECORDED)
    identity = identity_of(classifier, "classifier", data.sides, Gradients.FINITE)
    palettes = 0 if settings.purpose == "disco" else len(set(data.require_labels()))
    config = RestorerConfig(
        settings.purpose, settings.width, settings.blocks, settings.hidden, palettes, data.image_size, data.channels
    )
    earlier = _earlier_model(settings.start_from, config) if settings.start_from else None

    def start() -> Task:
        pairs = make_pairs(logits, identity, data, settings, meter.begin(2 * len(data), "inputs and targets"))
        network = Restorer(config, nnx.Rngs(settings.seed))
        network.start_as_identity()
        if earlier:
            nnx.update(network, nnx.state(earlier.network, nnx.Param))
        if network.palettes is not None:
            network.palettes.set_value(palettes_of(data, settings.seed))
        loss = jax.tree_util.Partial(_restoring_loss, logits if settings.logit_weight else None, settings.logit_weight)
        return Task(network, loss, functools.partial(_draw_pairs, pairs, data, settings))

    recipe = {key: getattr(settings, key) for key in _OF_PAIRS} | recorded_identity(classifier, identity)
    recipe |= {
        key: value for key in _BEYOND_THE_PAPERS if (value := getattr(settings, key)) != getattr(DiscoTraining, key)
    }
    recipe |= {"start_from": earlier.digest()} if earlier else {}
    train_with_adam(start, config, data, settings, folder, meter, **recipe)


def _denoising_loss(network: Restorer, batch: tuple[Array, Array]) -> Array:
    noisy, noise = batch
    return 0.5 * jnp.square(network(2 * noisy - 1) + noise).mean()


def train_adp(settings: ADPTraining, folder: Path, meter: Meter) -> None:
    """Train the network to predict minus the unit noise. The network is not given which of 232 levels the noise has."""
    data = training_data(settings, settings.size)
    config = RestorerConfig("adp", settings.width, settings.blocks, settings.hidden, 0, data.image_size, data.channels)
    levels = np.geomspace(settings.noise, 0.01, _ADP_LEVELS, dtype=np.float32)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        images = mirrored(data[rows].floats(), rng)
        z = rng.standard_normal(images.shape, np.float32)
        return images + rng.choice(levels, (len(rows), 1, 1, 1)) * z, z

    def start() -> Task:
        return Task(Restorer(config, nnx.Rngs(settings.seed)), _denoising_loss, draw)

    train_with_adam(start, config, data, settings, folder, meter, noise=settings.noise)
