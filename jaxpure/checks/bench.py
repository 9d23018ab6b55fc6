"""Running the benchmark. Each measurement runs in its own process, so it has the device and its own memory peak."""

import dataclasses
import importlib.metadata
import importlib.util
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import pandas as pd

from jaxpure.checks import time_jax
from jaxpure.checks.isolation import ProcessFailed, isolated
from jaxpure.checks.settings import RUNTIMES, TASKS, BenchSettings
from jaxpure.checks.workload import Timer, Workload, bench_model, median_seconds
from jaxpure.devices.architectures import fastest_precision, local_architecture
from jaxpure.devices.start import start
from jaxpure.errors import InputError, RunError
from jaxpure.inputs.precision import resolve
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.kernels.choice import candidates
from jaxpure.names import Named

_log = logging.getLogger("jaxpure")
# Per task: the batches to try, and the steps of the chain.
_CPU_SIZES = {"sample": ((16, 32), 2), "gradient": ((8, 16), 2), "latency": ((1,), 10), "injection": ((4,), 10)}
_ACCELERATOR_SIZES = {
    "sample": ((128, 512), 20),
    "gradient": ((64, 128, 256), 20),
    "latency": ((1,), 100),
    "injection": ((16,), 50),
}
_SIZED_FOR = 32
"""The image size that the batch sizes above are for. Larger images get batches with the same number of pixels."""


def _runtime_versions(runtimes: list[str]) -> dict[str, str]:
    """Return the runtimes' versions without importing the runtimes. Refuse a runtime that cannot be timed here."""
    if runtimes and (platform := jax.default_backend()) != "cpu":
        raise InputError(
            f"{runtimes[0]} can be timed on a CPU only, but JAX is using a {platform.upper()}. Set JAX_PLATFORMS=cpu."
        )
    for package in (*runtimes, "onnxscript") if runtimes else ():
        if not importlib.util.find_spec(package):
            raise InputError(f"--against {','.join(runtimes)} needs {package}: install jaxpure's 'runtimes' extra.")
    return {name: importlib.metadata.version(name) for name in runtimes}


def survey(settings: BenchSettings) -> dict[str, Any]:
    """Describe the device and the model. The reference is built too, so that a bad one is refused before timing."""
    start(in_torch=settings.in_torch)
    versions = _runtime_versions(settings.runtimes)
    if settings.purifier:
        open_purifier(Named.parse(settings.purifier), {}, settings.in_torch)
    model, path = bench_model(settings.score, settings.image_size, settings.in_torch)
    if not settings.against:
        return time_jax.survey(model, settings.precision)
    try:
        import torch

        from jaxpure.checks.references import reference_module
    except ImportError:
        raise InputError("--against needs PyTorch: install jaxpure's 'reference' extra.") from None
    reference = reference_module(model, path, settings.reference)[1]
    platform = jax.default_backend()
    if platform != "cpu" and not (platform == "gpu" and torch.cuda.is_available()):
        raise InputError(
            f"The installed PyTorch cannot use the {platform.upper()}, so jaxpure and PyTorch cannot be timed on the "
            "same device. Set JAX_PLATFORMS=cpu to compare them on the CPU, or leave out --against."
        )
    # Emulated bfloat16 is many times slower than float32, and would make a weak baseline.
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
    half = platform == "gpu" or (has_bfloat16 and settings.precision != "float32")
    facts = time_jax.survey(model, settings.precision)
    facts["versions"] |= {"torch": importlib.metadata.version("torch"), **versions}
    # From Ampere on, PyTorch by default rounds the operands of a float32 convolution to TF32.
    tf32 = platform == "gpu" and torch.cuda.is_tf32_supported()
    return facts | {
        "reference": reference,
        "torch_eager_precision": "tf32" if tf32 else "float32",
        "torch_best_precision": fastest_precision(local_architecture()) if half else "float32",
    }


def measure(
    workload: Workload, platform: str, timer: Timer = median_seconds
) -> tuple[list[dict[str, float]], str | None]:
    """Time a workload. Return a row for each batch size, and the reason why any remaining sizes could not run."""
    if workload.implementation.startswith("torch"):
        jax.config.update("jax_platforms", "cpu")
        from jaxpure.checks import time_torch

        measured = time_torch.measure(workload, "cpu" if platform == "cpu" else "cuda", timer)
    elif workload.implementation in RUNTIMES:
        from jaxpure.checks import time_runtimes

        measured = time_runtimes.measure(workload, timer)
    else:
        # One device, as PyTorch has: the injection task would spread over all of them.
        for option, one in (("num_cpu_devices", 1), ("cuda_visible_devices", "0"), ("rocm_visible_devices", "0")):
            jax.config.update(f"jax_{option}", one)
        measured = time_jax.measure(workload, timer)
    rows: list[dict[str, float]] = []
    try:
        rows.extend(measured)
    except Exception as error:  # No memory, no compiler, or a candidate kernel that this device refuses.
        return rows, f"{type(error).__name__}: {str(error).strip()[:160]}"
    return rows, None


def workloads(settings: BenchSettings, facts: dict[str, Any]) -> Iterator[Workload]:
    """Yield a workload for each task and implementation. `facts` is the result of `survey`."""
    platform = facts["device"]["platform"]
    precision = resolve(settings.precision, "chains", platform, facts["device"].get("architecture"))
    for task in settings.tasks:
        batches, steps = (_CPU_SIZES if platform == "cpu" else _ACCELERATOR_SIZES)[task]
        share = min(1, (_SIZED_FOR / facts["image_size"]) ** 2)
        batches = tuple(dict.fromkeys(max(1, int(batch * share)) for batch in batches))
        sides = [("jaxpure", precision)]
        if platform == "gpu" and task == "sample" and precision != "float32":
            others = [kernel for kernel in candidates(platform, precision) if kernel not in facts["kernels"]]
            sides += [(f"jaxpure+{kernel}", precision) for kernel in others]
            sides += [("jaxpure-plain", precision)] if facts["kernels"] else []
            sides += [("jaxpure-float32", "float32")]
        if settings.against_torch:
            sides += [("torch-eager", facts["torch_eager_precision"]), ("torch-best", facts["torch_best_precision"])]
            if task == "sample" and facts["torch_eager_precision"] != "float32":
                sides += [("torch-eager-float32", "float32")]
        sides += [(name, "float32") for name in settings.runtimes if task != "gradient"]
        chosen = settings.batch if settings.batch and task != "latency" else batches
        length = settings.steps or (0 if settings.purifier else steps)
        if task == "injection":
            length = max(length, 10)  # A step for each position.
        named = {name: getattr(settings, name) for name in ("reference", "purifier", "image_size", "in_torch")}
        for implementation, used in sides:
            yield Workload(implementation, settings.score, task, used, chosen, length, keeps=length <= 10, **named)


class BenchTable:
    """A row per implementation and task, at its best batch size. All rows go into `facts["every_batch"]`."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts = facts
        self.rows: list[dict[str, Any]] = []
        facts["every_batch"] = []

    def add(self, workload: Workload, measured: list[dict[str, float]]) -> None:
        """Record a workload's measurements, of which `measured` has one row for each batch size."""
        names = {key: getattr(workload, key) for key in ("implementation", "model", "task", "precision")}
        names |= {"purifier": workload.purifier} if workload.purifier else {}
        self.facts["every_batch"] += [names | row for row in measured]
        best = max(measured, key=lambda row: row["images_per_s" if workload.purifier else "evals_per_s"])
        row = names | best | {"steps": workload.steps}
        # Only jaxpure's programs are counted. The others cost a direct convolution in each pass, recomputed or not.
        passes = 1 if workload.task != "gradient" else 2 if workload.keeps else 3
        row.setdefault("matrix_flops_per_evaluation", passes * self.facts["flops_per_evaluation"])
        self.rows.append(row)

    def frame(self) -> pd.DataFrame:
        """The table, with each row's speed relative to jaxpure's and to the device's measured ceilings."""
        table = pd.DataFrame(self.rows).sort_values("task", key=lambda tasks: tasks.map(TASKS.index), kind="stable")
        ours = table.task.map(table[table.implementation == "jaxpure"].set_index("task").evals_per_s)
        if "purifier" in table:
            return table  # The shares are those of the score model's arithmetic alone.
        facts = self.facts
        matrix_share = table.evals_per_s * table.matrix_flops_per_evaluation / facts["matrix_flops_per_s"]
        return table.assign(
            jaxpure_speedup=ours / table.evals_per_s,
            matrix_share=matrix_share.where(table.precision == facts["matrix_precision"]),
            copy_share=table.evals_per_s * table.bytes_per_evaluation / facts["copy_bytes_per_s"],
        )


def run_bench(
    settings: BenchSettings, announce: Callable[[str], None]
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """After each measurement, yield the table so far and the device's facts."""
    facts = isolated(survey, settings)
    table = BenchTable(facts)
    # PyTorch compiles for minutes per shape, so it goes last. Where it is slowest, it uses eager's best batch.
    for workload in sorted(workloads(settings, facts), key=lambda workload: workload.implementation == "torch-best"):
        eager = [
            row["batch"] for row in table.rows if (row["implementation"], row["task"]) == ("torch-eager", workload.task)
        ]
        slow_to_compile = facts["device"]["platform"] == "cpu" or workload.task == "gradient"
        if workload.implementation == "torch-best" and slow_to_compile and eager:
            workload = dataclasses.replace(workload, batches=tuple(eager))
        announce(f"Timing the {workload.task} task for {workload.implementation}")
        try:
            measured, problem = isolated(measure, workload, facts["device"]["platform"])
        except ProcessFailed as error:
            measured, problem = [], str(error)
        if problem and not measured and workload.implementation == "jaxpure":
            raise RunError(f"The {workload.task} task failed: {problem}")
        if problem:
            _log.warning("%s could not be timed at every batch size: %s", workload.implementation, problem)
        if measured:
            table.add(workload, measured)
            yield table.frame(), facts
