"""Train `demo-score`, the small score model of the demo's robust accuracies, and copy it into the package.

    python -m experiments.make_demo_score --data cifar10_train_20k.npz

An attack and its checks compile about a dozen programs that each contain the score network. With `ddpm-cifar10` that
alone takes minutes, so this network has a single resolution and no attention. It denoises, but cannot generate images.
"""

import argparse
from pathlib import Path

import numpy as np
from flax import nnx

from experiments.ship_purifiers import ship
from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.registry import ASSETS
from jaxpure.diffusion.levels import STEPS
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.runs.progress import meter
from jaxpure.training.adam import Task, train_with_adam
from jaxpure.training.batches import mirrored, training_data
from jaxpure.training.score import noise_prediction_loss
from jaxpure.training.settings import ScoreTraining

CONFIG = DDPMConfig(widths=(16,), blocks=1, attention_levels=(), groups=4, middle_attention=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("runs/demo-score"))
    given = parser.parse_args()
    settings = ScoreTraining(data=given.data, steps=4000, batch=8, learning_rate=0.004)
    data = training_data(settings, settings.size)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Half of the levels are below 125, where purification works."""
        images = mirrored(2 * data[rows].floats() - 1, rng)
        levels = np.ceil(STEPS * (1 - rng.random(len(rows))) ** 3).astype(int)
        return images, levels, rng.standard_normal(images.shape, np.float32)

    task = Task(DDPM(CONFIG, nnx.Rngs(settings.seed)), noise_prediction_loss, draw)
    with meter("steps") as progress:
        train_with_adam(lambda: task, CONFIG, data, settings, given.out, progress)
    ship(open_model(given.out), ASSETS / "demo_score")


if __name__ == "__main__":
    main()
