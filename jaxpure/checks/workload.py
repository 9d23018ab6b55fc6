"""The benchmark's workloads and timers, which jaxpure and the other implementations share."""

import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.checkpoints.assumptions import warn_of_assumptions
from jaxpure.checkpoints.foreign import reconfigured
from jaxpure.checkpoints.loading import locate
from jaxpure.checkpoints.model import Model
from jaxpure.checks.settings import MODULE_IMAGE_SIZE
from jaxpure.errors import InputError
from jaxpure.inputs.models import as_score, open_source
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import UserFunction
from jaxpure.models.adm import ADM, ADMConfig
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig

POSITIONS = tuple(tenth / 10 for tenth in range(1, 10))
EPSILON = 1e-3
RANDOM_MODELS: dict[str, Callable[[], Any]] = {
    "random-ddpmpp-deep": lambda: NCSNpp(NCSNppConfig()),
    "random-ddpm-cifar10": lambda: DDPM(DDPMConfig()),
    # Ho et al.'s U-Net for LSUN and CelebA-HQ, and guided-diffusion's unconditional one for ImageNet.
    "random-ddpm-256": lambda: DDPM(DDPMConfig(256, widths=(128, 128, 256, 256, 512, 512), attention_levels=(4,))),
    "random-adm-256": lambda: ADM(ADMConfig()),
}
_REPEATS, _ENOUGH_SECONDS = 5, 8
Timer = Callable[[Callable[[], object]], float]
"""A timer returns the seconds that one call of compiled work takes."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """One task for one implementation, tried at each batch size. For injection, that is the number of images.

    A named `purifier` replaces the plain chain. If `steps` is 0, that purifier uses its own default horizon.
    """

    implementation: str
    model: str
    task: str
    precision: str
    batches: tuple[int, ...]
    steps: int
    reference: str | None = None
    purifier: str | None = None
    image_size: int | None = None
    in_torch: bool = False
    keeps: bool = False
    """Whether the plain chain's gradient keeps its activations or recomputes each step, in JAX and PyTorch alike."""

    def open_model(self) -> tuple[Any, Path | None]:
        """The workload's score model, and its checkpoint file if it has one."""
        return bench_model(self.model, self.image_size, self.in_torch)

    def evaluations(self, batch: int) -> int:
        """The network evaluations that the task needs, whatever an implementation spends on them."""
        branches = sum(round(self.steps * (1 - q)) for q in POSITIONS) if self.task == "injection" else 0
        return batch * (self.steps + branches)


def with_random_weights(network: Any) -> Any:
    """Fill a network that holds only shapes with random weights, which are the same on every machine."""
    generator = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray(
            generator.standard_normal(leaf.shape, np.float32) / np.float32(np.prod(leaf.shape[:-1]) ** 0.5)
        )

    return jax.tree.map(draw, network)


def bench_model(source: str, image_size: int | None = None, in_torch: bool = False) -> tuple[Any, Path | None]:
    """Return a score model and its file. A `RANDOM_MODELS` name gives random weights, which do not affect the time."""
    if source.lower() in RANDOM_MODELS:
        if image_size:
            raise InputError(f"{source} has a fixed image size. Leave out --image-size.")
        return Model(with_random_weights(RANDOM_MODELS[source.lower()]())), None
    model = open_source(source, image_size=image_size, in_torch=in_torch)
    warn_of_assumptions(model)
    if isinstance(model, UserFunction):
        raise InputError(f"{source} is a JAX function, but the benchmark needs a checkpoint or a PyTorch module.")
    as_score(model, "float32", kernels=())
    if isinstance(model, TorchModel):
        return dataclasses.replace(model, image_size=image_size or MODULE_IMAGE_SIZE), None
    return reconfigured(model, image_size=model.network.config.image_size or MODULE_IMAGE_SIZE), locate(source)[0]


def seconds(work: Callable[[], object]) -> float:
    """The time of one call, which must itself wait for the device."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object]) -> float:
    """The median time of five calls after a warm-up call, or of fewer calls once they have taken 8 seconds."""
    work()
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        times.append(seconds(work))
    return statistics.median(times)


def resident_peak() -> int:
    """The process's peak resident memory in bytes; Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
