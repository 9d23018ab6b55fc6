"""ADBM's loss on test images, before and after `jaxpure train adbm`, with the same noise and times for both.

    python -m benchmarks.adbm_loss --classifier resnet56-4bfd9763.th --tuned runs/adbm

The loss that training logs cannot show this change: it varies between batches by far more than a short run lowers it.
"""

import argparse

import jax
import numpy as np

import jaxpure
from benchmarks.scripts import run_script
from jaxpure.data.loading import load_data
from jaxpure.intervals import student
from jaxpure.training.bridge import bridge_loss, drawn_batch
from jaxpure.training.settings import ADBMTraining

_BATCH = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classifier", required=True)
    parser.add_argument("--tuned", required=True, help="The folder of the fine-tuned score model.")
    parser.add_argument("--score", default="ddpm-cifar10", help="The score model that the fine-tuning began with.")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--images", type=int, default=256)
    given = parser.parse_args()

    data, rng = load_data(given.data)[: given.images], np.random.default_rng(0)
    parts = (data[start : start + _BATCH] for start in range(0, len(data), _BATCH))
    batches = [drawn_batch(part.floats(), part.require_labels(), rng) for part in parts]
    logits, loss = jaxpure.load_classifier(given.classifier), jax.jit(bridge_loss, static_argnums=2)
    before, after = (
        np.array([loss(logits, ADBMTraining.budget, ADBMTraining.iterations, score, batch) for batch in batches])
        for score in map(jaxpure.load_score, (given.score, given.tuned))
    )
    change, low, high = student(after - before)
    print(f"The loss on {len(data)} images is {before.mean():.5f} before the fine-tuning and {after.mean():.5f} after.")
    print(f"The change is {change:+.5f}, with a 95% interval from {low:+.5f} to {high:+.5f}.")
    print(f"The loss decreased on {(after < before).sum()} of {len(batches)} batches.")


if __name__ == "__main__":
    run_script(main)
