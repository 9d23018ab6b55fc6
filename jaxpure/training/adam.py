"""What the purifiers' and the score model's training share: the optimiser, and what their folders record."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from jaxtyping import Int

from jaxpure.data.dataset import Dataset
from jaxpure.runs.progress import Meter
from jaxpure.training.batches import rows_at
from jaxpure.training.loop import fit, shown_on
from jaxpure.training.settings import AdamTraining
from jaxpure.training.update import Loss

_MOST_STEPS_BETWEEN_SAVES = 1000

Draw = Callable[[Int[np.ndarray, " batch"], np.random.Generator], Any]
"""From the rows of a step's images and that step's generator, the arrays that the loss takes."""


def adam_recipe(config: Any, settings: AdamTraining) -> dict[str, Any]:
    """What fixes the training of a network with that configuration, besides its data and its loss."""
    of_adam = {key: getattr(settings, key) for key in ("steps", "batch", "learning_rate", "ema", "seed")}
    return dataclasses.asdict(config) | of_adam


def fit_adam(
    network: Any,
    loss: Loss,
    draw: Draw,
    data: Dataset,
    settings: AdamTraining,
    folder: Path,
    meter: Meter,
    precision: str,
) -> Any:
    """The network, trained on each image once an epoch."""
    steps, seed = settings.steps, settings.seed

    def batch_at(step: int) -> Any:
        return draw(rows_at(step, len(data), settings.batch, seed), np.random.default_rng([seed, 1, step]))

    return fit(
        network,
        loss,
        optax.adam(optax.warmup_cosine_decay_schedule(0, settings.learning_rate, steps // 20, steps)),
        batch_at,
        steps=steps,
        folder=folder,
        save_every=min(_MOST_STEPS_BETWEEN_SAVES, math.ceil(steps / 10)),
        on_step=shown_on(meter, steps),
        precision=precision,
        ema=settings.ema,
    )
