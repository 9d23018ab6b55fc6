"""Timing jaxpure, with the same functions that the commands run."""

import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxpure.checks.arithmetic import matrix_flops
from jaxpure.checks.workload import EPSILON, POSITIONS, Timer, Workload, median_seconds, resident_peak, seconds
from jaxpure.contracts.channels import usual_channels
from jaxpure.devices.memory import default_batch
from jaxpure.diffusion.activations import keeping, recomputing
from jaxpure.diffusion.lanes import run_segment, run_tree, segment_at
from jaxpure.diffusion.noise import image_keys
from jaxpure.diffusion.packing import Packing, pack
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.tree import Tree
from jaxpure.inputs.environment import environment
from jaxpure.inputs.models import as_score
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.inputs.user_functions import Opened
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.tuning import refuse_idle_cudnn
from jaxpure.names import Named
from jaxpure.protocols import parts_in_torch
from jaxpure.purifiers.cost import all_calls
from jaxpure.study.experiments import injection


def _image_shape(score: ScoreModel) -> tuple[int, ...]:
    sides = score.image_size, score.image_size
    return *sides, usual_channels(score, "score", sides)


def survey(model: Opened, precision: str) -> dict[str, Any]:
    """The device and its kernels, the model's arithmetic per evaluation, and the device's measured ceilings."""
    facts = environment(as_score(model, resolve(precision, "chains", jax.default_backend())))
    score = as_score(model, "float32", kernels=())
    x = jnp.zeros((1, *_image_shape(score)))
    with jax.default_device(jax.devices("cpu")[0]):  # Only the CPU back end counts before compiling.
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (score, x))
        cost: Any = jax.jit(lambda score, x: score(x, 0.1)).lower(*shapes).cost_analysis()

    def rate(work: float, function: Callable[..., jax.Array], array: jax.Array) -> float:
        """The work per second in the best of three calls. Each runs 10 dependent operations, to hide dispatch."""
        program = jax.jit(lambda a: jax.lax.fori_loop(0, 10, lambda _, b: function(b, a), a))
        return 10 * work / min(seconds(lambda: program(array).block_until_ready()) for _ in range(3))

    cpu = jax.default_backend() == "cpu"
    side, length = (2048, 2**26) if cpu else (8192, 2**28)
    fastest = resolve("auto", "chains", jax.default_backend())
    matrix = jax.random.normal(jax.random.key(0), (side, side), fastest) / side**0.5
    copy_rate = rate(8 * length, lambda b, _: b + 1, jnp.zeros(length, jnp.float32))
    matrix_rate = rate(2 * side**3, jnp.matmul, matrix)
    if cpu:  # XLA's products can be slower there than PyTorch's whole network.
        on_host = np.asarray(matrix)
        matrix_rate = max(matrix_rate, 2 * side**3 / min(seconds(lambda: on_host @ on_host) for _ in range(10)))
    return facts | {
        "image_size": score.image_size,
        "matrix_precision": matrix.dtype.name,
        "flops_per_evaluation": math.nan if parts_in_torch(score) else cost["flops"],
        "matrix_flops_per_s": matrix_rate,
        "copy_bytes_per_s": copy_rate,
    }


def _purifier(workload: Workload, score: ScoreModel) -> Any:
    named = Named.parse(workload.purifier or "diffusion")
    source = open_purifier(named, {"horizon": workload.steps or None}, workload.in_torch)
    return source.finish(source.build(score), score, _image_shape(score))


def injection_packing(steps: int, lanes: int) -> Packing:
    """The injection task's grid."""
    tree = Tree()
    injection(tree, Sampler(), "shared", [steps], [EPSILON], POSITIONS)
    return pack(tree, lanes)


class _Program(NamedTuple):
    """`run` does a task by calling the program that `lower` gives, `calls` times."""

    lower: Callable[[], jax.stages.Lowered]
    run: Callable[[], object]
    calls: int = 1

    def compile(self) -> jax.stages.Compiled:
        return self.lower().compile()


def _program(workload: Workload, score: ScoreModel, batch: int) -> _Program:
    keys = image_keys(0, jnp.arange(batch))
    images = jax.random.uniform(jax.random.key(0), (batch, *_image_shape(score)))
    if workload.task == "injection":
        sampler = Sampler()
        packing = injection_packing(workload.steps, max(1, default_batch(score.image_size) // batch))
        slots = jnp.zeros((packing.slots, *images.shape))
        return _Program(
            lambda: run_segment.lower(score, sampler, keys, slots, segment_at(packing, 0)),
            lambda: run_tree(score, sampler, packing, keys, {"clean": images}),
            len(packing.table.source) // packing.segment,
        )

    def task(purify: Any, keys: jax.Array, x: jax.Array) -> jax.Array:
        if workload.task != "gradient":
            return purify(keys, x)
        with contextlib.nullcontext() if workload.purifier else keeping() if workload.keeps else recomputing():
            return jax.grad(lambda x: jnp.square(purify(keys, x)).sum())(x)

    program, arguments = jax.jit(task), (_purifier(workload, score), keys, images)
    return _Program(lambda: program.lower(*arguments), lambda: program(*arguments).block_until_ready())


def bytes_touched(compiled: Any) -> float:
    """The bytes that a program accesses: XLA's count, plus the operands and results of jaxpure's kernels."""
    calls = "\n".join(re.findall(r'.*custom_call_target="jaxpure_.*', compiled.as_text()))
    floats = sum(math.prod(map(int, sides.split(","))) for sides in re.findall(r"f32\[([\d,]+)\]", calls))
    return compiled.cost_analysis()["bytes accessed"] + 4 * floats


def measure(workload: Workload, timer: Timer = median_seconds) -> Iterator[dict[str, float]]:
    """Yield a row per batch size that fits. Compilation is timed with an empty cache, and then with a filled one."""
    name, *added = workload.implementation.split("+")
    kernels = () if name == "jaxpure-plain" else (*chosen_kernels(workload.precision), *added)
    score = as_score(workload.open_model()[0], workload.precision, kernels)
    refuse_idle_cudnn(score, added)
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        compilation_cache.reset_cache()
        for batch in workload.batches:
            program = _program(workload, score, batch)
            cold = seconds(program.compile)
            jax.clear_caches()
            cached, compiled = seconds(program.compile), program.compile()
            flops = program.calls * matrix_flops(program.lower())
            elapsed = timer(program.run)
            # XLA counts a loop's body once, so this is the traffic of one step.
            traffic = bytes_touched(compiled) / batch if workload.task != "injection" else float("nan")
            calls = batch * all_calls(_purifier(workload, score)) if workload.purifier else workload.evaluations(batch)
            yield {
                "batch": batch,
                "devices": jax.local_device_count() if workload.task == "injection" else 1,
                "evals_per_s": calls / elapsed,
                "images_per_s": batch / elapsed,
                "compile_s": cold,
                "cached_compile_s": cached,
                "peak_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident_peak()),
                "bytes_per_evaluation": traffic,
                "matrix_flops_per_evaluation": flops / calls if calls else math.nan,
            }
