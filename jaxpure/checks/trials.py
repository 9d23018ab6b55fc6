"""The work of the doctor's subprocesses: describing the device, and running a reduced DDPM++ on it."""

import os
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checks.workload import seconds, with_random_weights
from jaxpure.devices.cuda_packages import two_cudnns
from jaxpure.devices.memory import device_bytes
from jaxpure.devices.start import open_devices, unseen_accelerator
from jaxpure.diffusion.noise import image_keys
from jaxpure.inputs.environment import environment
from jaxpure.inputs.precision import resolve
from jaxpure.kernels.choice import Kernels, default_kernels
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.tuning import refuse_idle_cudnn, tuned
from jaxpure.purifiers.diffusion import diffusion_purifier

# The deep model's two largest levels, so that kernels meet the shapes that they will be used on.
CONFIG = NCSNppConfig(widths=(128, 256), blocks=1)
_COMPARED_IMAGES, _ACCELERATOR_BATCH = 2, 128
_STEPS, _STRIDE = 4, 25
_FEWEST_TIMINGS, _TIMING_SECONDS = 3, 0.5


class Survey(NamedTuple):
    """A description of the device. `precision` is the default for chains, and `kernels` are its default kernels."""

    versions: dict[str, str]
    device: dict[str, Any]
    precision: str
    kernels: Kernels
    warning: str | None


class Outputs(NamedTuple):
    """A trial's outputs for the first images of its batch."""

    network: np.ndarray
    gradient: np.ndarray
    chain: np.ndarray


def survey() -> Survey:
    """Start JAX as a command would, and describe the device and its defaults."""
    open_devices()
    found, device = environment(()), jax.local_devices()[0]
    memory = device_bytes() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    runtime = {"runtime": " ".join(device.client.platform_version.split()), "memory_bytes": memory}
    precision = resolve("auto", "chains", device.platform)
    kernels = default_kernels(device.platform, precision)
    return Survey(
        found["versions"], found["device"] | runtime, precision, kernels, two_cudnns() or unseen_accelerator()
    )


@jax.jit
def _network_and_gradient(score: ScoreModel, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The score and its gradient. The score is computed separately, since `vjp` replaces some kernels."""
    return score(x, 0.1), jax.vjp(lambda x: score(x, 0.1), x)[1](cotangent)[0]


def run_trial(precision: str, kernels: Kernels) -> tuple[Outputs, float]:
    """Run the reduced DDPM++. Return its outputs, and the chain's network evaluations per second."""
    score = ScoreModel(tuned(with_random_weights(NCSNpp(CONFIG)), precision, kernels))
    refuse_idle_cudnn(score, kernels)
    batch = _COMPARED_IMAGES if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
    shape = (batch, CONFIG.image_size, CONFIG.image_size, CONFIG.channels)
    x = jnp.asarray(np.random.default_rng(1).random(shape, np.float32))
    cotangent = np.random.default_rng(2).standard_normal(shape, np.float32)
    network, gradient = _network_and_gradient(score, 2 * x - 1, cotangent)
    purify = diffusion_purifier(score, horizon=_STEPS * _STRIDE, sampler="posterior", stride=_STRIDE)
    arguments = purify, image_keys(0, np.arange(batch)), x
    chain = jax.jit(lambda purify, keys, x: purify(keys, x))
    outputs = Outputs(*(np.asarray(each)[:_COMPARED_IMAGES] for each in (network, gradient, chain(*arguments))))
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < _TIMING_SECONDS:
        times.append(seconds(lambda: chain(*arguments).block_until_ready()))
    return outputs, batch * _STEPS / statistics.median(times)


def reference() -> tuple[Outputs, float]:
    """Run the trial on XLA's own operations in float32 on the CPU, whatever JAX_PLATFORMS says."""
    jax.config.update("jax_platforms", "cpu")
    return run_trial("float32", ())
