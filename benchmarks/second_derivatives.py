"""The time of the exact gradient of a purifier that computes gradients itself, relative to the purifier's own time."""

import contextlib
import time
from typing import Any

import jax
import numpy as np

import jaxpure
from benchmarks.common import default_setting, parser
from jaxpure.diffusion.activations import keeping, recomputing
from jaxpure.protocols import true_float32

_ROUNDS = 5


def purified(purify: Any, keys: jax.Array, x: jax.Array) -> jax.Array:
    return (purify(keys, x) ** 2).sum()


@true_float32()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("purifiers", nargs="*", default=["lm", "scoreopt", "scoreopt:form=n"])
    arguments.add_argument("--batch", type=int, default=4)
    options = arguments.parse_args()
    score, x = default_setting(options.score)
    x, keys = x[: options.batch], jaxpure.image_keys(0, np.arange(options.batch))
    forms: dict[str, tuple[Any, Any]] = {
        "purifier": (contextlib.nullcontext, purified),
        "gradient with stored activations": (keeping, jax.value_and_grad(purified, 2)),
        "gradient with recomputed activations": (recomputing, jax.value_and_grad(purified, 2)),
    }
    for name in options.purifiers:
        purify, programs, compiling = jaxpure.load_purifier(name, score), {}, {}
        for form, (context, function) in forms.items():
            begun = time.perf_counter()
            with context():
                programs[form] = jax.jit(function).lower(purify, keys, x).compile()
            compiling[form] = time.perf_counter() - begun
        seconds: dict[str, list[float]] = {form: [] for form in forms}
        for _ in range(_ROUNDS):
            for form, program in programs.items():
                begun = time.perf_counter()
                jax.block_until_ready(program(purify, keys, x))
                seconds[form].append(time.perf_counter() - begun)
        for form, program in programs.items():
            ratio = np.median(np.divide(seconds[form], seconds["purifier"]))
            megabytes = program.memory_analysis().temp_size_in_bytes / len(x) / 2**20
            print(
                f"{name}, {form}: {np.median(seconds[form]) / len(x):.2f} s and {megabytes:,.0f} MiB per image, "
                f"{ratio:.2f} times the purifier's time, after {compiling[form]:.0f} s of compiling"
            )


if __name__ == "__main__":
    main()
