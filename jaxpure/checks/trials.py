"""What the doctor's processes do: look at the device, and run a reduced DDPM++ on it."""

import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checks.workload import seconds, with_random_weights
from jaxpure.diffusion.noise import image_keys
from jaxpure.kernels.choice import Kernels, default_kernels
from jaxpure.memory import device_bytes
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.tuning import tuned
from jaxpure.purifiers.diffusion import diffusion_purifier
from jaxpure.runs.devices import environment
from jaxpure.runs.precision import resolve
from jaxpure.runs.start import unseen_accelerator

# The deep model's two largest levels, so that kernels meet the shapes that they will be used on.
CONFIG = NCSNppConfig(widths=(128, 256), blocks=1)
_COMPARED_IMAGES, _ACCELERATOR_BATCH = 2, 128
_STEPS, _STRIDE = 4, 25
_FEWEST_TIMINGS, _TIMING_SECONDS = 3, 0.5


class Survey(NamedTuple):
    """`precision` is the one that chains take by default, and `kernels` are the platform's default for it."""

    versions: dict[str, str]
    device: dict[str, Any]
    precision: str
    kernels: Kernels
    warning: str | None


class Outputs(NamedTuple):
    """Of the first images."""

    network: np.ndarray
    gradient: np.ndarray
    chain: np.ndarray


def survey() -> Survey:
    """Start JAX as a command would."""
    found, device = environment(()), jax.local_devices()[0]
    runtime = {"runtime": " ".join(device.client.platform_version.split()), "memory_bytes": device_bytes()}
    precision = resolve("auto", "chains", device.platform)
    kernels = default_kernels(device.platform, precision)
    return Survey(found["versions"], found["device"] | runtime, precision, kernels, unseen_accelerator())


@jax.jit
def _network_and_gradient(score: ScoreModel, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, pull = jax.vjp(lambda x: score(2 * x - 1, 0.1), x)
    return y, pull(cotangent)[0]


def run_trial(precision: str, kernels: Kernels) -> tuple[Outputs, float]:
    """The outputs, and the chain's network evaluations a second."""
    score = ScoreModel(tuned(with_random_weights(NCSNpp(CONFIG)), precision, kernels))
    batch = _COMPARED_IMAGES if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
    shape = (batch, CONFIG.image_size, CONFIG.image_size, CONFIG.channels)
    x = jnp.asarray(np.random.default_rng(1).random(shape, np.float32))
    cotangent = np.random.default_rng(2).standard_normal(shape, np.float32)
    # Under a derivative a kernel's plain version takes over, so it is the chain that shows the kernel itself.
    network, gradient = _network_and_gradient(score, x, cotangent)
    arguments = diffusion_purifier(score, horizon=_STEPS * _STRIDE, sampler="posterior", stride=_STRIDE), image_keys(0, np.arange(batch)), x
    chain = jax.jit(lambda purify, keys, x: purify(keys, x))
    outputs = Outputs(*(np.asarray(each)[:_COMPARED_IMAGES] for each in (network, gradient, chain(*arguments))))
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < _TIMING_SECONDS:
        times.append(seconds(lambda: chain(*arguments).block_until_ready()))
    return outputs, batch * _STEPS / statistics.median(times)


def reference() -> Outputs:
    """XLA's own operations in float32 on the CPU, whatever JAX_PLATFORMS says."""
    jax.config.update("jax_platforms", "cpu")
    return run_trial("float32", ())[0]
