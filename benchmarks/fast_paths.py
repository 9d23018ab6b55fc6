"""Each fast path's error against plain float32: in one network evaluation, in a chain, and in the accuracy."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxpure
from benchmarks.common import parser
from jaxpure.checks.workload import bench_model
from jaxpure.data.loading import load_data
from jaxpure.diffusion.chain import noised, reverse_noise, to_images
from jaxpure.diffusion.noise import norms
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.step import Step
from jaxpure.inputs.models import as_score
from jaxpure.kernels.choice import candidates
from jaxpure.models.adapters import ScoreModel, predict_all

HORIZON = 100
PATHS = {
    "cpu": {
        **{name: ("float32", [name]) for name in candidates("cpu", "float32")},
        "bfloat16": ("bfloat16", []),
        "float16": ("float16", []),
    },
    "gpu": {
        "bfloat16": ("bfloat16", []),
        "float16": ("float16", []),
        **{name: ("bfloat16", [name]) for name in candidates("gpu", "bfloat16")},
    },
    "tpu": {"bfloat16": ("bfloat16", [])},
}


@jax.jit
def advance(
    score: ScoreModel, sampler: Sampler, keys: jax.Array, x: jax.Array, step: Step
) -> tuple[jax.Array, jax.Array]:
    psi = score(x, step.s)
    return sampler.advance(lambda x, s: psi, x, step, reverse_noise(keys, x)(step)), psi


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", default="cifar10")
    options.add_argument("--classifier", default="cifar10-resnet56")
    options.add_argument("--images", type=int, default=32)
    options.add_argument("--sampler", default="euler")
    options.add_argument("--stride", type=int, default=1)
    paths = PATHS[jax.default_backend()]
    options.add_argument("--paths", nargs="+", choices=paths, default=list(paths))
    arguments = options.parse_args()
    model, data = bench_model(arguments.score)[0], load_data(arguments.data).select(arguments.images)
    logits, sampler = jaxpure.load_classifier(arguments.classifier), Sampler(arguments.sampler, arguments.stride)
    keys = jaxpure.image_keys(0, data.ids)

    def purify(precision: str, kernels: list[str]) -> tuple[jax.Array, jax.Array, np.ndarray]:
        """The first score, the last state and its classes."""
        score = as_score(model, precision, kernels)
        first, *rest = sampler.steps(HORIZON)
        x, psi = advance(score, sampler, keys, noised(sampler, HORIZON, keys, jnp.asarray(data.floats())), first)
        for step in rest:
            x = advance(score, sampler, keys, x, step)[0]
        return psi, x, predict_all(logits, np.asarray(to_images(x)))

    plain, failed = purify("float32", []), []
    print(f"plain float32: accuracy {(plain[2] == data.labels).mean():.3g}", flush=True)
    # Each row is printed as it comes, and candidates go last: a kernel that fails can take the process with it.
    for name in arguments.paths:
        try:
            psi, x, classes = purify(*paths[name])
        except Exception as error:  # Whatever a device or a compiler refuses a kernel with.
            print(f"{name}: not measured. {type(error).__name__}: {str(error).strip()[:300]}", flush=True)
            failed.append(name)
            continue
        row = {
            "accuracy": (classes == data.labels).mean(),
            "changed classes": (classes != plain[2]).sum(),
            "relative L2 of one evaluation": float((norms(psi - plain[0]) / norms(plain[0])).mean()),
            "L2 of the chain": float(norms(x - plain[1]).mean()),
        }
        print(f"{name}:", ", ".join(f"{quantity} {value:.3g}" for quantity, value in row.items()), flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
