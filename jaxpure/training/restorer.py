"""Training DISCO's network: on attacked images for `disco`, `oap` and `oap-guided`, and on noise for `adp`."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxpure.activity import doing
from jaxpure.contracts.channels import COLOUR
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.schedule import at_level
from jaxpure.inputs.checks import check_labels, check_size, finish_classifier
from jaxpure.inputs.class_orders import check_class_order
from jaxpure.inputs.classifier_guesses import ClassifierTest
from jaxpure.inputs.grey import Part, with_agreed_channels
from jaxpure.inputs.guesses import contest_labels, contest_normalisation
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.images import Begun, fitted_to
from jaxpure.inputs.models import as_classifier, open_source
from jaxpure.inputs.user_functions import Opened
from jaxpure.models.restorer import PALETTE_SIDE, Restorer, RestorerConfig
from jaxpure.protocols import Logits
from jaxpure.runs.progress import Meter
from jaxpure.runs.warnings import check_accuracy
from jaxpure.training.adam import OF_ADAM, Task, train_with_adam
from jaxpure.training.batches import mirrored, training_data
from jaxpure.training.folder import begun_with, refuse_other_flags
from jaxpure.training.pairs import Pairs, make_pairs
from jaxpure.training.settings import ADPTraining, DiscoTraining

_ADP_LEVELS = 232
_OF_PAIRS = ("budget", "iterations", "opposite_steps", "horizon")


def _palettes(data: Dataset, seed: int) -> Array:
    """Choose one seeded image of each class, resized to a palette."""
    order = np.random.default_rng([seed, 2]).permutation(len(data))
    chosen = data[order[np.unique(data.require_labels()[order], return_index=True)[1]]].floats()
    return jax.image.resize(chosen, (len(chosen), PALETTE_SIDE, PALETTE_SIDE, data.channels), "nearest")


def _restoring_loss(network: Restorer, batch: tuple[Array, Array, Array, Array]) -> Array:
    inputs, targets, levels, noise = batch
    return jnp.abs(network(at_level(inputs, levels[:, None, None, None], noise)) - targets).mean()


def _draw_pairs(pairs: Pairs, horizon: int, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    both = np.concatenate([side[rows] for side in pairs], axis=3) / np.float32(127.5) - 1
    both = mirrored(mirrored(both, rng).swapaxes(1, 2), rng)
    if both.shape[1] == both.shape[2]:
        both = np.where(rng.random(len(rows))[:, None, None, None] < 0.5, both.swapaxes(1, 2), both)
    else:  # The images of a batch have one shape, so only square ones can be transposed one by one.
        both = both.swapaxes(1, 2)
    inputs, targets = np.split(both, 2, axis=3)
    return inputs, targets, rng.integers(0, horizon + 1, len(rows)), rng.standard_normal(inputs.shape, np.float32)


@doing("Loading and testing the classifier")
def _classifier_and_data(settings: DiscoTraining, folder: Path) -> tuple[Opened, Logits, Dataset]:
    """The classifier to attack, checked against the training images, and these with its labels."""
    data, digest = training_data(settings, settings.size), begun_with(folder)
    data.require_labels()
    check_class_order(data, settings.class_order)
    refuse_other_flags(folder, settings, [*_OF_PAIRS, *OF_ADAM, "width", "blocks", "hidden", "purpose"])
    classifier = open_source(settings.classifier, mean=settings.mean, std=settings.std, in_torch=settings.in_torch)
    built = as_classifier(classifier)
    if data.channels == COLOUR:  # Images of one channel make a network of one, whatever the classifier takes.
        data, _ = with_agreed_channels(data, [Part(classifier.source, built, "classifier")])
    check_size(classifier, built, data.sides, data.name)
    logits, classes = finish_classifier(classifier, built, data.image_shape)
    fitted = fitted_to(classifier, classes, data, settings.class_order, Begun(digest, False) if digest else None)
    check_labels(classifier, classes, fitted.source, is_whole_source=True)
    if not digest:
        test = ClassifierTest(classifier.source, logits, classes, fitted.source, data.channels)
        contest_labels(test, fitted, settings.class_order, settings.first_label)
        contest_normalisation(test, classifier, built)
    check_accuracy(logits, classes, fitted.source)
    return classifier, logits, fitted.source


def train_restorer(settings: DiscoTraining, folder: Path, meter: Meter) -> None:
    """Minimise the L1 error to the targets, under flips and transposes, from inputs noised up to the horizon."""
    classifier, logits, data = _classifier_and_data(settings, folder)
    identity = identity_of(classifier, "classifier", data.sides, Gradients.FINITE)
    palettes = 0 if settings.purpose == "disco" else len(set(data.require_labels()))
    config = RestorerConfig(
        settings.purpose, settings.width, settings.blocks, settings.hidden, palettes, data.image_size, data.channels
    )

    def start() -> Task:
        pairs = make_pairs(logits, identity, data, settings, meter.begin(2 * len(data), "inputs and targets"))
        network = Restorer(config, nnx.Rngs(settings.seed))
        network.start_as_identity()
        if network.palettes is not None:
            network.palettes.set_value(_palettes(data, settings.seed))
        return Task(network, _restoring_loss, functools.partial(_draw_pairs, pairs, settings.horizon))

    of_pairs = {key: getattr(settings, key) for key in _OF_PAIRS}
    of_pairs |= {"classifier": classifier.identity(), "classifier probe": identity.get("probe")}
    of_pairs |= {f"classifier {key}": identity[key] for key in identity.keys() & {"gradient probe"}}
    train_with_adam(start, config, data, settings, folder, meter, **of_pairs)


def _denoising_loss(network: Restorer, batch: tuple[Array, Array]) -> Array:
    noisy, noise = batch
    return 0.5 * jnp.square(network(2 * noisy - 1) + noise).mean()


def train_adp(settings: ADPTraining, folder: Path, meter: Meter) -> None:
    """Train the network to predict minus the unit noise, without being told which of 232 levels it has."""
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
