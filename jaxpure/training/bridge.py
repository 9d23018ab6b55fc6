"""Fine-tuning a score model as an adversarial diffusion bridge model (ADBM, Li et al. 2025)."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxpure.attacks.losses import cross_entropy
from jaxpure.checkpoints.assumptions import warn_of_assumptions
from jaxpure.checkpoints.model import Model
from jaxpure.diffusion.schedule import clean_estimate, integrated_beta, sigma
from jaxpure.errors import InputError
from jaxpure.inputs.checks import check_size
from jaxpure.inputs.identities import Gradients, identity_of
from jaxpure.inputs.models import as_score, open_source
from jaxpure.models.adapters import ScoreModel
from jaxpure.protocols import Images, Logits, Score
from jaxpure.runs.progress import Meter
from jaxpure.threats.base import per_image
from jaxpure.training.adam import OF_ADAM, Task, train_with_adam
from jaxpure.training.attacked_classifier import classifier_and_data, recorded_identity
from jaxpure.training.batches import may_be_mirrored, mirrored
from jaxpure.training.settings import ADBMTraining

_OF_ATTACK = ("budget", "iterations")
_HORIZONS, _EARLIEST_TIME = (0.1, 0.2), 1e-5
_WARM_UP_SHARE = 5000 / 30_000


class Batch(NamedTuple):
    """Clean states with their labels, and every random value of a step. All images of a batch share one `horizon`."""

    clean: Images
    labels: Int[Array, " batch"]
    horizon: Float[Array, " batch"]
    time: Float[Array, " batch"]
    noise: Images
    start: Images
    """The attack's starting perturbation, as a multiple of its budget from -1 to 1."""


def bridged(batch: Batch, perturbation: Images) -> tuple[Images, Images]:
    """The state at the batch's time, and the noise that would take it to the clean state.

    The perturbation enters the state with the full weight √ᾱ at the horizon, and with weight 0 at time 0.
    """
    deviation, alpha = per_image(sigma(batch.time)), per_image(jnp.exp(-integrated_beta(batch.time) / 2))
    share = deviation**2 / alpha / per_image(jnp.expm1(integrated_beta(batch.horizon)))
    target = batch.noise + share / deviation * perturbation
    return alpha * batch.clean + deviation * target, target


def bridge_attack(score: Score, logits: Logits, batch: Batch, budget: float, iterations: int) -> Images:
    """The perturbation of the clean states after signed gradient ascent on the denoised images' cross-entropy."""
    radius = 2 * budget

    def allowed(perturbation: Images) -> Images:
        return (batch.clean + perturbation.clip(-radius, radius)).clip(-1, 1) - batch.clean

    def loss(perturbation: Images) -> Array:
        states = bridged(batch, perturbation)[0]
        estimate = clean_estimate(states, score(states, batch.time), per_image(batch.time))
        return cross_entropy(logits((estimate + 1) / 2), batch.labels).sum()

    def step(_: Array, perturbation: Images) -> Images:
        return allowed(perturbation + radius * jnp.sign(jax.grad(loss)(perturbation)))

    return jax.lax.fori_loop(0, iterations, step, allowed(radius * batch.start))


def bridge_loss(logits: Logits, budget: float, iterations: int, score: Any, batch: Batch) -> Float[Array, ""]:
    """The squared error of the predicted noise under the attack, which is not differentiated."""
    states, target = bridged(batch, bridge_attack(jax.lax.stop_gradient(score), logits, batch, budget, iterations))
    predicted_noise = -per_image(sigma(batch.time)) * score(states, batch.time)
    return jnp.square(predicted_noise - target).mean()


def drawn_batch(
    images: Float[np.ndarray, "batch h w c"], labels: Int[np.ndarray, " batch"], rng: np.random.Generator
) -> Batch:
    """Draw a `Batch` for images in [0, 1], with one horizon for all images and an earlier time for each."""
    horizon = np.full(len(images), rng.uniform(*_HORIZONS), np.float32)
    time = rng.uniform(_EARLIEST_TIME, horizon).astype(np.float32)
    noise, start = rng.standard_normal(images.shape, np.float32), rng.uniform(-1, 1, images.shape).astype(np.float32)
    parts: list[Any] = [2 * images - 1, labels, horizon, time, noise, start]
    return Batch(*parts)


def train_adbm(settings: ADBMTraining, folder: Path, meter: Meter) -> None:
    """Minimise the bridge's loss with Adam at a constant rate after its warm-up, on gradients clipped to norm 1."""
    model = open_source(settings.score)
    if not isinstance(model, Model):
        raise InputError(
            f"{model.source} is your own code, which 'jaxpure train adbm' cannot fine-tune. "
            "Give a checkpoint as --score."
        )
    warn_of_assumptions(model)
    untuned = as_score(model, "float32", kernels=())
    classifier, logits, data = classifier_and_data(settings, folder, (*_OF_ATTACK, *OF_ADAM))
    check_size(model, untuned, data.sides, data.name)
    if data.channels != untuned.channels:
        raise InputError(
            f"The images of {data.name} have {data.channels} channel{'s' * (data.channels > 1)}, but the score model "
            f"{model.source} needs {untuned.channels}."
        )

    def draw(rows: np.ndarray, rng: np.random.Generator) -> Batch:
        images = mirrored(data[rows].floats(), rng) if may_be_mirrored(data) else data[rows].floats()
        return drawn_batch(images, data[rows].require_labels(), rng)

    def saved(score: ScoreModel) -> Model:
        return dataclasses.replace(model, network=score.network, origin={}, stated=())

    rates = optax.linear_schedule(0, settings.learning_rate, max(1, round(_WARM_UP_SHARE * settings.steps)))
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rates))
    loss = jax.tree_util.Partial(bridge_loss, logits, settings.budget, settings.iterations)
    recipe = {key: getattr(settings, key) for key in _OF_ATTACK} | {"purpose": "adbm", "score": model.identity()}
    recipe |= recorded_identity(classifier, identity_of(classifier, "classifier", data.sides, Gradients.FINITE))
    task = Task(untuned, loss, draw, saved, optimizer)
    train_with_adam(lambda: task, model.network.config, data, settings, folder, meter, **recipe)
