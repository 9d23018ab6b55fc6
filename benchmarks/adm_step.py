"""One reverse step of the full-size ADM on one image, forward and backward: its time and its memory.

The network is that of guided-diffusion's 256x256_diffusion_uncond.pt, with random weights. The step is a long one, so
that its gradient depends on the network, and that gradient is checked by finite differences.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpure
from benchmarks.common import parser
from benchmarks.scripts import run_script
from jaxpure.checks.workload import bench_model, resident_peak
from jaxpure.devices.memory import memory_of
from jaxpure.errors import RunError
from jaxpure.inputs.models import as_score
from jaxpure.models.tuning import kernels_in

_HORIZON = 150
_DIFFERENCE, _TOLERANCE = 1e-4, 0.01
"""The root mean square of a pixel's change in the finite difference, and the relative error that it may show."""


def timed(label: str, work: Callable[[], Any]) -> Any:
    """Do the work, and print its time and the process's peak memory so far."""
    wall, processor = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(work())
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    print(f"{label:24}{wall:9.1f}{processor:14.1f}{resident_peak() / 2**30:11.2f}", flush=True)
    return result


def main() -> None:
    options = parser(__doc__)
    options.set_defaults(score="random-adm-256")
    source = options.parse_args().score
    print(f"{'':24}{'seconds':>9}{'processor s':>14}{'peak GiB':>11}")
    model = timed("Building", lambda: bench_model(source)[0])
    score, config, random = as_score(model, "float32"), model.network.config, np.random.default_rng(0)
    x, cotangent = random.random((2, 1, config.image_size, config.image_size, config.channels), np.float32)
    fixed = (
        jaxpure.diffusion_purifier(score, _HORIZON, sampler="posterior", stride=_HORIZON),
        jaxpure.image_keys(0, [0]),
    )

    def step(purify: Any, keys: jax.Array, x: jax.Array) -> jax.Array:
        return purify(keys, x)

    def gradient_of_step(purify: Any, keys: jax.Array, x: jax.Array) -> jax.Array:
        return jax.vjp(lambda x: purify(keys, x), x)[1](cotangent - 0.5)[0]

    forward = timed("Compiling forward", lambda: jax.jit(step).lower(*fixed, x).compile())
    timed("Forward, first call", lambda: forward(*fixed, x))
    at_x = timed("Forward", lambda: forward(*fixed, x))
    backward = timed("Compiling the gradient", lambda: jax.jit(gradient_of_step).lower(*fixed, x).compile())
    gradient = np.asarray(timed("Forward and backward", lambda: backward(*fixed, x)), np.float64)

    moved = (x + _DIFFERENCE * gradient / np.sqrt(np.square(gradient).mean())).astype(np.float32)
    change = np.vdot(np.asarray(forward(*fixed, moved) - at_x, np.float64), cotangent - 0.5)
    error = abs(change / np.vdot(gradient, moved - x) - 1)
    memory = " and ".join(f"{memory_of(program) / 2**30:.2f}" for program in (forward, backward))
    print(f"{source}: {model.parameters:,} parameters, on {', '.join(kernels_in(score)) or 'plain XLA'}.")
    print(f"XLA counts {memory} GiB for the forward and gradient programs, including the weights.")
    print(f"The gradient's relative error against a finite difference is {error:.1e}.")
    if not error <= _TOLERANCE:
        raise RunError(f"The gradient's relative error of {error:.1e} is above the tolerance of {_TOLERANCE:g}.")


if __name__ == "__main__":
    run_script(main)
