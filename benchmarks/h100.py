"""Compile the deep DDPM++ for an H100 with XLA's CUDA compiler, on a machine without a GPU.

The script reports the compiler's counts of kernels and bytes, and not a speed. Nothing runs, so nothing is autotuned.
It needs Python 3.12, `pip install "jax[cuda13]==0.11.2"` and JAX_PLATFORMS=cpu.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx
from jax.experimental import topologies

import jaxpure
from benchmarks.hlo_counts import step_kernels
from jaxpure.attacks import search
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.settings import AttackSettings
from jaxpure.checkpoints.model import Model
from jaxpure.checks.time_jax import injection_packing
from jaxpure.checks.workload import bench_model
from jaxpure.devices.memory import memory_of
from jaxpure.diffusion.lanes import run_segment, segment_at
from jaxpure.diffusion.sampler import Sampler
from jaxpure.inputs.models import as_classifier, as_score
from jaxpure.kernels.choice import Kernels, candidates, default_kernels
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.resnet import ResNet, ResNetConfig

STEPS = 100
# The H100 SXM's data sheet, as the text of XLA's GpuTargetConfigProto.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


class Program(NamedTuple):
    """`states` go through the network at once."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    states: int


def _batch(images: int) -> tuple[jax.Array, jax.Array]:
    return jaxpure.image_keys(0, np.arange(images)), jnp.zeros((images, 32, 32, 3))


def sample(score: ScoreModel) -> Program:
    purify = jaxpure.diffusion_purifier(score, horizon=STEPS)
    return Program(lambda purify, keys, x: purify(keys, x), (purify, *_batch(256)), 256)


def injection(score: ScoreModel) -> Program:
    packing, (keys, x) = injection_packing(STEPS, lanes=4), _batch(64)
    arguments = (score, Sampler(), keys, jnp.zeros((packing.slots, *x.shape)), segment_at(packing, 0))
    return Program(run_segment.program, arguments, packing.lanes * len(x))


def gradient(score: ScoreModel) -> Program:
    function = jax.grad(lambda purify, keys, x: jnp.square(purify(keys, x)).sum(), argnums=2)
    return Program(function, (jaxpure.diffusion_purifier(score, horizon=STEPS), *_batch(128)), 128)


def attack(score: ScoreModel) -> Program:
    """PGD with 16 EOT samples for each of 8 images, through the chain and ResNet-56."""
    classifier = Model(ResNet(ResNetConfig(blocks=9), nnx.Rngs(0)), (0.5,) * 3, (0.25,) * 3)
    logits = as_classifier(classifier, kernels=default_kernels("gpu", "float32"))
    defence, labels = Defence(jaxpure.diffusion_purifier(score, horizon=STEPS), logits), np.zeros(8, np.int32)
    pgd = ATTACKS["pgd"].stages(AttackSettings(eot=16), 10, 128, random=True)[0].search
    state = jax.eval_shape(search.first_state, pgd, *_batch(8), labels, labels)
    return Program(search.run_search.program, (defence, pgd, np.int32(1), state), 8 * pgd.draws.group)


class Case(NamedTuple):
    program: Callable[[ScoreModel], Program]
    precision: str
    kernels: Kernels


def cases() -> dict[str, Case]:
    half = default_kernels("gpu", "bfloat16")
    found = {each.__name__: Case(each, "bfloat16", half) for each in (sample, injection, gradient, attack)}
    found["injection-float32"] = Case(injection, "float32", default_kernels("gpu", "float32"))
    found["sample-plain"] = Case(sample, "bfloat16", ())
    others = [name for name in candidates("gpu", "bfloat16") if name not in half]
    return found | {f"sample+{name}": Case(sample, "bfloat16", (*half, name)) for name in others}


def compiled_for_h100(program: Program) -> Any:
    facts = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {facts} }}'
    target += ' device_description_str: "NVIDIA H100 80GB HBM3"'
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    on_it = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: x.update(sharding=on_it), jax.eval_shape(lambda each: each, program.arguments))
    # JAX asks the local device whether cuDNN's attention may have wide heads. The H100 would say yes.
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", return_value=True):
        return jax.jit(program.function).lower(*shapes).compile()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--out", type=Path, required=True, help="A folder for h100.csv and each program's text.")
    options.add_argument("--programs", nargs="+", choices=cases(), default=list(cases()))
    arguments = options.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    model, rows = bench_model("random-ddpmpp-deep")[0], []
    for name in arguments.programs:
        case, start = cases()[name], time.perf_counter()
        program = case.program(as_score(model, case.precision, case.kernels))
        row = {"program": name, "precision": case.precision, "states": program.states, "jax": jax.__version__}
        try:
            compiled = compiled_for_h100(program)
        except (RuntimeError, ValueError) as error:
            row["not_compiled"] = str(error).strip().splitlines()[0][:200]
        else:
            row["compile_s"] = round(time.perf_counter() - start)
            (arguments.out / f"{name}.txt").write_text(text := compiled.as_text())
            kernels = step_kernels(text)
            row["kernels_per_step"] = len(kernels)
            row["megabytes_per_state"] = round(sum(kernel.bytes_moved for kernel in kernels) / program.states / 1e6, 1)
            row["memory_gigabytes"] = round(memory_of(compiled) / 1e9, 1)
        rows.append(row)
        print(row, flush=True)
        pd.DataFrame(rows).convert_dtypes().to_csv(arguments.out / "h100.csv", index=False)


if __name__ == "__main__":
    main()
