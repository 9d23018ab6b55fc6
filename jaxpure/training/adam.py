"""Training with Adam, which the purifiers and the score model share."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax
from jaxtyping import Int

from jaxpure.checkpoints.model import Model
from jaxpure.data.dataset import Dataset
from jaxpure.runs.progress import Meter
from jaxpure.training.batches import rows_at
from jaxpure.training.folder import trained_in
from jaxpure.training.loop import fit, shown_on
from jaxpure.training.settings import AdamTraining
from jaxpure.training.update import Loss

OF_ADAM = ("steps", "batch", "learning_rate", "ema", "seed")
_MOST_STEPS_BETWEEN_SAVES = 1000

Draw = Callable[[Int[np.ndarray, " batch"], np.random.Generator], Any]
"""A function from the rows of a step's images and that step's generator to the arrays that the loss takes."""


class Task(NamedTuple):
    """An untrained network, its loss and its batches. `saved` turns the trained network into a `Model`."""

    network: Any
    loss: Loss
    draw: Draw
    saved: Callable[[Any], Model] = Model
    optimizer: optax.GradientTransformation | None = None
    """An optimiser to use instead of Adam with warm-up and cosine decay."""


def train_with_adam(
    start: Callable[[], Task], config: Any, data: Dataset, settings: AdamTraining, out: Path, meter: Meter, **more: Any
) -> None:
    """Train `start()` unless `out` already holds its model. The folder records `config`, Adam's settings and `more`."""
    steps, seed = settings.steps, settings.seed

    def train(precision: str) -> Model:
        task, rates = start(), optax.warmup_cosine_decay_schedule(0, settings.learning_rate, steps // 20, steps)
        network = fit(
            task.network,
            task.loss,
            task.optimizer or optax.adam(rates),
            lambda i: task.draw(rows_at(i, len(data), settings.batch, seed), np.random.default_rng([seed, 1, i])),
            steps=steps,
            folder=out,
            save_every=min(_MOST_STEPS_BETWEEN_SAVES, math.ceil(steps / 10)),
            on_step=shown_on(meter, steps),
            precision=precision,
            ema=settings.ema,
        )
        return task.saved(network)

    of_adam = {key: getattr(settings, key) for key in OF_ADAM}
    trained_in(out, settings, dataclasses.asdict(config) | of_adam | more, data, train)
