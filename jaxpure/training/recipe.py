"""What the purifiers' and the score model's training share: settings, batches and the optimiser."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from jaxtyping import Int

from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.training.loop import fit
from jaxpure.training.update import Loss

_MOST_STEPS_BETWEEN_SAVES = 1000

OnStep = Callable[[int, float], None]
Draw = Callable[[Int[np.ndarray, " batch"], np.random.Generator], Any]
"""From the rows of a step's images and that step's generator, the arrays that the loss takes."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Adam, warmed up over a twentieth of the steps and then decayed to 0 along a cosine, with a moving average."""

    steps: int
    batch: int
    learning_rate: float
    ema: float = 0.999
    seed: int = 0

    def check(self, data: Dataset) -> None:
        """Refuse settings that cannot be trained with."""
        if self.steps < 1 or not 1 <= self.batch <= len(data):
            raise InputError(f"Training needs --steps of 1 or more, and a --batch from 1 to the {len(data)} images.")
        if not (0 < self.learning_rate < math.inf and 0 <= self.ema < 1):
            raise InputError("Training needs a --learning-rate above 0, and an --ema from 0 to below 1.")

    def fit(self, network: Any, loss: Loss, draw: Draw, images: int, folder: Path, on_step: OnStep) -> Any:
        """Train on `images` rows, each once an epoch."""

        def batch_at(step: int) -> Any:
            return draw(rows_at(step, images, self.batch, self.seed), np.random.default_rng([self.seed, 1, step]))

        rate = optax.warmup_cosine_decay_schedule(0, self.learning_rate, self.steps // 20, self.steps)
        save_every = min(_MOST_STEPS_BETWEEN_SAVES, math.ceil(self.steps / 10))
        options = {"steps": self.steps, "folder": folder, "save_every": save_every, "on_step": on_step, "ema": self.ema}
        return fit(network, loss, optax.adam(rate), batch_at, **options)  # type: ignore[arg-type]


def rows_at(step: int, images: int, batch: int, seed: int) -> Int[np.ndarray, " batch"]:
    """A step's share of its epoch's order."""
    epoch, position = divmod(step, images // batch)
    return np.random.default_rng([seed, 0, epoch]).permutation(images)[position * batch :][:batch]


def mirrored(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image flipped left to right, or not, by a coin."""
    return np.where(rng.random(len(images))[:, None, None, None] < 0.5, images[:, :, ::-1], images)
