"""Comparing a model with what its PyTorch reference computed."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checkpoints.foreign import key_table
from jaxpure.checkpoints.model import Model
from jaxpure.diffusion.chain import denoise
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.step import stack
from jaxpure.errors import InputError
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.layers import GroupNorm
from jaxpure.models.tuning import tuned

Golden = Mapping[str, np.ndarray]

_LAYER_TOLERANCE = 1e-4
_NETWORK_KEYS = ("x", "y", "cotangent", "grad_x")
_SCORE_KEYS = ("x", "s", "score", "cotangent", "grad_score")
_PURIFICATION_KEYS = ("x0", "e", "states")


class Check(NamedTuple):
    """The relative error of one compared quantity, and the largest error that passes."""

    quantity: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether the error is within the tolerance. A NaN error fails."""
        return self.error <= self.tolerance


class Parity(NamedTuple):
    """The results of a comparison. `layers` are in the order in which they run."""

    checks: list[Check]
    layers: list[Check]


def read_golden(path: Path) -> Golden:
    """Read a golden file, which stores a reference's outputs, its scores at some times, or a purification's states."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            golden = dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read the reference outputs in {path}: {error}") from None
    if {"score", "grad_x"} <= golden.keys() and "y" not in golden:  # The score at a single time.
        golden |= {"score": golden["score"][None], "grad_score": golden["grad_x"][None]}
    if not any(set(keys) <= golden.keys() for keys in (_NETWORK_KEYS, _SCORE_KEYS, _PURIFICATION_KEYS)):
        wanted = "; or ".join(", ".join(keys) for keys in (_NETWORK_KEYS, _SCORE_KEYS, _PURIFICATION_KEYS))
        raise InputError(f"{path} is not a file of reference outputs. It must hold the arrays {wanted}.")
    return golden


def layer_names(model: Model) -> set[str]:
    """The names of the PyTorch modules that correspond to layers of jaxpure's network."""
    return set(key_table(model).module_names(model.network).values())


def _nhwc(array: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, -3, -1) if array.ndim >= 4 else array


def _error(ours: Any, theirs: np.ndarray, order: float = np.inf) -> float:
    """‖a - b‖ / ‖b‖ over the whole array, by default in the maximum norm."""
    if ours.shape != theirs.shape:
        return np.inf
    return float(np.linalg.norm(np.ravel(ours - theirs), order) / (np.linalg.norm(theirs.ravel(), order) + 1e-30))


def _worst_error(ours: Any, theirs: np.ndarray) -> float:
    """The largest error among the entries of the first axis, or NaN if any error is NaN."""
    return float(np.max(list(map(_error, ours, theirs)))) if len(ours) == len(theirs) else np.inf


def _check_network(model: Model, network: Any, golden: Golden) -> Parity:
    x, classifier = _nhwc(golden["x"]), model.mean is not None
    if classifier == ("t" in golden) or x.ndim != 4 or x.shape[3] != getattr(network.config, "channels", 3):
        raise InputError(
            f"The reference is for a different kind of model than this {model.architecture} network. Both must be "
            "classifiers or both score models, with the same number of channels. Check --reference."
        )
    order: list[tuple[str, bool]] = []

    def forward(network: Any, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        names, outputs = key_table(model).module_names(network), []

        def tap(block: Any, output: jax.Array) -> jax.Array:
            order.append((names[id(block)], isinstance(block, GroupNorm)))
            outputs.append(output[0])
            return output

        if classifier:
            return network((x - jnp.asarray(model.mean)) / jnp.asarray(model.std), tap), outputs
        return network(x, jnp.asarray(golden["t"], x.dtype), tap), outputs

    @jax.jit
    def run(network: Any, x: jax.Array, cotangent: jax.Array) -> Any:
        y, pullback, outputs = jax.vjp(lambda x: forward(network, x), x, has_aux=True)
        return y, pullback(cotangent if cotangent.shape == y.shape else jnp.zeros_like(y))[0], outputs

    y, gradient, outputs = jax.device_get(run(network, x, _nhwc(golden["cotangent"])))
    layers = {}
    for key in (key for key in golden if key.startswith("act/")):
        # A container's output is that of the last of its layers.
        inside = [i for i, (name, _) in enumerate(order) if f"{name}.".startswith(f"{key[4:]}.")]
        if inside:
            ours, theirs = outputs[inside[-1]], golden[key]
            theirs = _nhwc(theirs.reshape(1, *theirs.shape[-ours.ndim :]))[0]
            # jaxpure's GroupNorm includes the SiLU that follows it.
            theirs = np.asarray(jax.nn.silu(theirs)) if order[inside[-1]][1] else theirs
            layers[inside[-1], key] = Check(key[4:], _error(ours, theirs), _LAYER_TOLERANCE)
    # Per sample, since a VE model's scale goes as 1/σ.
    output_error = _error(y, golden["y"]) if classifier else _worst_error(y, _nhwc(golden["y"]))
    checks = [Check("output", output_error, 1e-5 if classifier else 5e-5)]
    if "grad_x" in golden:
        expected = _nhwc(golden["grad_x"])
        # Rounding can flip a ReLU near zero, which changes a few entries of a classifier's gradient a lot.
        checks.append(
            Check("input gradient (L2)", _error(gradient, expected, 2), 5e-3)
            if classifier
            else Check("input gradient", _worst_error(gradient, expected), 1e-4)
        )
    return Parity(checks, [check for _, check in sorted(layers.items())])


def _check_scores(score: ScoreModel, golden: Golden) -> Iterator[Check]:
    x, cotangent = _nhwc(golden["x"]), _nhwc(golden["cotangent"])

    @jax.jit
    def run(score: ScoreModel, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pullback = jax.vjp(lambda x: score(x, s), x)
        return value, pullback(cotangent if cotangent.shape == x.shape else jnp.zeros_like(x))[0]

    values, gradients = zip(*(run(score, s) for s in golden["s"].ravel().astype(np.float32)), strict=True)
    yield Check(
        f"score at {len(values)} time{'s' * (len(values) != 1)}", _worst_error(values, _nhwc(golden["score"])), 1e-4
    )
    yield Check("score's gradient", _worst_error(gradients, _nhwc(golden["grad_score"])), 2e-4)


def _check_purification(score: ScoreModel, golden: Golden) -> Iterator[Check]:
    sampler = Sampler("diffpure" if "dW" in golden else "euler")
    z = golden["dW"] / np.sqrt(golden["dt"]).reshape(-1, 1, 1, 1, 1) if "dW" in golden else golden["z"]
    horizon, (alpha, sigma) = len(z), sampler.forward_scales(len(z))

    @jax.jit
    def run(score: ScoreModel, x0: jax.Array, e: jax.Array, z: jax.Array) -> jax.Array:
        final, states = denoise(
            score, sampler, stack(sampler.steps(horizon)), alpha * x0 + sigma * e, lambda step: z[horizon - step.t]
        )
        return jnp.concatenate([states, final[None]])

    x0, e, z = map(_nhwc, (golden["x0"], golden["e"], z))
    yield Check(f"purification, {horizon} steps", _error(run(score, x0, e, z), _nhwc(golden["states"])), 5e-5)
    if "grad_x0" in golden:
        gradient = jax.grad(lambda x0: jnp.vdot(run(score, x0, e, z)[-1], _nhwc(golden["cotangent"])))(x0)
        yield Check("purification's gradient", _error(gradient, _nhwc(golden["grad_x0"])), 5e-5)


def compare(model: Model, golden: Golden, precision: str = "float32") -> Parity:
    """Compare the model with every array of the reference, using the same kernels as the experiments do."""
    network = tuned(model.network, precision)
    checks, layers = _check_network(model, network, golden) if "y" in golden else ([], [])
    if layers:
        checks.append(
            Check(f"worst of {len(layers)} layers", float(np.max([layer.error for layer in layers])), _LAYER_TOLERANCE)
        )
    for key, check in (("grad_score", _check_scores), ("states", _check_purification)):
        if key in golden:
            if model.schedule is None:
                raise InputError(
                    "The reference outputs are those of a score model, but the model to check is a classifier. "
                    "Give the score model with --score, or use another --reference."
                )
            checks += check(ScoreModel(network, model.schedule), golden)
    return Parity(checks, layers)
