"""The time and memory of a chain's gradient relative to its forward pass, by default and with every step recomputed.

Each row runs in its own process. The three programs are timed in alternation, and each ratio is the median over the
rounds.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxpure
from benchmarks.common import default_setting, parser
from jaxpure.blocks import recomputing
from jaxpure.checks.isolation import isolated
from jaxpure.checks.workload import resident_peak
from jaxpure.protocols import Images, Keys, Purify

_MIB = 2**20


def _forward(purify: Purify, keys: Keys, x: Images) -> Images:
    return purify(keys, x)


def _gradient(purify: Purify, keys: Keys, x: Images) -> Images:
    return jax.grad(lambda x: jnp.square(purify(keys, x)).sum())(x)


def _seconds(program: Callable[..., jax.Array], arguments: tuple[Any, ...]) -> np.ndarray:
    """The wall-clock time and the processor time of one call."""
    before = np.array([time.perf_counter(), time.process_time()])
    program(*arguments).block_until_ready()
    return np.array([time.perf_counter(), time.process_time()]) - before


def measure(source: str, steps: int, batch: int, rounds: int) -> dict[str, float]:
    """One row. `*_mib` is a program's working memory, as XLA allots it, and `peak_mib` all that the row has held."""
    score, images = default_setting(source)
    x = jax.random.uniform(jax.random.key(0), (batch, *images.shape[1:]))
    arguments = jaxpure.diffusion_purifier(score, steps), jaxpure.image_keys(0, range(batch)), x
    programs: dict[str, Any] = {}
    for name, function in {"forward": _forward, "gradient": _gradient, "recomputing": _gradient}.items():
        with recomputing() if name == "recomputing" else contextlib.nullcontext():
            programs[name] = jax.jit(function).lower(*arguments).compile()
    _, default, recomputed = (np.asarray(program(*arguments)) for program in programs.values())
    times = np.array([[_seconds(program, arguments) for program in programs.values()] for _ in range(rounds)])
    wall, processor = np.median(times / times[:, :1], axis=0).T
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident_peak())
    return {
        "steps": steps,
        "batch": batch,
        "forward_s": np.median(times[:, 0, 0]),
        "gradient_ratio": wall[1],
        "recomputing_ratio": wall[2],
        "gradient_processor_ratio": processor[1],
        "recomputing_processor_ratio": processor[2],
        **{f"{name}_mib": each.memory_analysis().temp_size_in_bytes // _MIB for name, each in programs.items()},
        "peak_mib": peak // _MIB,
        "difference": float(np.linalg.norm(default - recomputed) / np.linalg.norm(recomputed)),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, nargs="+", default=[2, 5, 10])
    arguments.add_argument("--batch", type=int, nargs="+", default=[4, 16])
    arguments.add_argument("--rounds", type=int, default=3)
    options = arguments.parse_args()
    sizes = itertools.product(options.steps, options.batch)
    rows = [isolated(measure, options.score, steps, batch, options.rounds) for steps, batch in sizes]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
