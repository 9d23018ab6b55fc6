"""What the benchmark scripts share."""

import argparse

import jax
import jax.numpy as jnp

from jaxpure.checks.workload import bench_model
from jaxpure.devices.memory import default_batch
from jaxpure.inputs.models import as_score
from jaxpure.inputs.precision import resolve
from jaxpure.models.adapters import ScoreModel


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that accepts --score."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--score", default="ddpm-cifar10")
    return result


def default_setting(source: str) -> tuple[ScoreModel, jax.Array]:
    """The model as this device runs it by default, and a default batch of random images."""
    score = as_score(bench_model(source)[0], resolve("auto", "chains", jax.default_backend()))
    shape = (default_batch(score.image_size), score.image_size, score.image_size, 3)
    return score, jax.random.uniform(jax.random.key(0), shape, jnp.float32)
