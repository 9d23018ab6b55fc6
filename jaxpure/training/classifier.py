"""Training the small classifier: cross-entropy, flips and shifts, and Muon on the convolutions."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from jaxpure.activity import doing
from jaxpure.checkpoints.model import Model
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.inputs.models import as_classifier
from jaxpure.intervals import Interval, wilson
from jaxpure.models.adapters import predict_all
from jaxpure.models.convnet import ConvNet, ConvNetConfig
from jaxpure.runs.progress import Meter
from jaxpure.training.batches import may_be_mirrored, rows_at, training_data
from jaxpure.training.folder import trained_in
from jaxpure.training.loop import fit, shown_on
from jaxpure.training.settings import ClassifierTraining

_MEAN, _STD = 0.5, 0.25
_SHIFT, _LEARNING_RATE = 2, 0.03


class TestAccuracy(NamedTuple):
    """The accuracy on the test images, with its 95% interval."""

    share: Interval
    images: int


def _batch(data: Dataset, settings: ClassifierTraining, step: int) -> tuple[np.ndarray, np.ndarray]:
    epoch, chosen = step // (len(data) // settings.batch), data[rows_at(step, len(data), settings.batch, settings.seed)]
    height, width = chosen.sides
    padded = np.pad(chosen.floats(), ((0, 0), (_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)), "reflect")
    corners = np.random.default_rng([settings.seed, 1, step]).integers(0, 2 * _SHIFT + 1, (settings.batch, 2))
    images = np.stack([x[i : i + height, j : j + width] for x, (i, j) in zip(padded, corners, strict=True)])
    # Each image is mirrored in every second epoch, which covers both views sooner than random flips do.
    mirrored = ((chosen.ids + epoch) % 2 == 1) & may_be_mirrored(data)
    images[mirrored] = images[mirrored, :, ::-1]
    return (images - np.float32(_MEAN)) / np.float32(_STD), chosen.require_labels()


def _loss(network: ConvNet, batch: tuple[Array, Array]) -> Array:
    images, labels = batch
    targets = optax.smooth_labels(jax.nn.one_hot(labels, network.config.classes), 0.1)
    return optax.softmax_cross_entropy(network(images), targets).mean()


def _optimizer(steps: int) -> optax.GradientTransformation:
    warm_up = steps // 20
    rising = optax.linear_schedule(0, _LEARNING_RATE, warm_up)
    falling = optax.linear_schedule(_LEARNING_RATE, 0, steps - warm_up)
    kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return optax.contrib.muon(
        optax.join_schedules([rising, falling], [warm_up]),
        beta=0.9,
        weight_decay=0.1,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(lambda p: kernel if p.ndim == 4 else None, tree),
    )


def train_classifier(settings: ClassifierTraining, folder: Path, meter: Meter) -> TestAccuracy | None:
    """Train into `folder`, or resume from it. Returns the accuracy on the test data, if there is any."""
    data = training_data(settings, size_multiple=4)
    config = ConvNetConfig(
        pooled=(0, 1, 3) if math.gcd(*data.sides) % 8 == 0 else (0, 2),
        classes=int(data.require_labels().max()) + 1,
        image_size=data.image_size,
        channels=data.channels,
    )
    if config.classes == 1:
        raise InputError(f"{data.name} has only one class, but a classifier needs two or more.")
    label_flags: dict[str, Any] = {
        "label_column": None if settings.labels else settings.label_column,
        "first_label": settings.first_label,
    }
    test = load_data(settings.test_data, **label_flags) if settings.test_data else None
    if test is not None:
        if test.sides != data.sides or test.labels is None:
            height, width = data.sides
            raise InputError(f"{test.name} must hold labelled images of the training size, {width}x{height}.")
        test = test.select(None, classes=settings.classes)
        if data.channels == 1 and not is_grey(test.images):
            raise InputError(
                f"{test.name} has colour images, but the classifier is trained on grey images of one channel."
            )
        test = test.with_channels(data.channels)
        if (top := test.require_labels().max()) >= config.classes:
            raise InputError(
                f"{test.name} has labels up to {top}, but the training data has only {config.classes} classes."
            )
        if None not in (test.class_names, data.class_names) and test.class_names != data.class_names:
            raise InputError(
                f"The class folders of {test.name} differ from those of {data.name}, so their labels do not match. "
                "Give test data with the same class folders."
            )
    steps_per_epoch = len(data) // settings.batch
    steps = settings.epochs * steps_per_epoch

    def train(precision: str) -> Model:
        network = fit(
            ConvNet(config, nnx.Rngs(settings.seed)),
            _loss,
            _optimizer(steps),
            lambda step: _batch(data, settings, step),
            steps=steps,
            folder=folder,
            save_every=steps_per_epoch,
            on_step=shown_on(meter, steps),
            precision=precision,
        )
        mean, std = (_MEAN,) * data.channels, (_STD,) * data.channels
        return Model(network, mean, std, {"classes": data.class_names} if data.class_names else {})

    recipe = {"epochs": settings.epochs, "batch": settings.batch, "learning_rate": _LEARNING_RATE}
    model = trained_in(folder, settings, recipe | {"seed": settings.seed}, data, train)
    if test is None:
        return None
    with doing("Classifying the test images"):
        correct = np.equal(predict_all(as_classifier(model), test.floats(), test.ids), test.require_labels())
    return TestAccuracy(wilson(correct), len(test))
