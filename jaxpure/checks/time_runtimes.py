"""Timing ONNX Runtime and OpenVINO on a CPU in float32, on the exported PyTorch reference. This imports torch."""

import functools
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from jaxpure.checks.isolation import isolated
from jaxpure.checks.references import reference_module, state_shape
from jaxpure.checks.time_torch import TorchStep, chain_task
from jaxpure.checks.torch_chain import TorchChain, output_tensor
from jaxpure.checks.workload import Timer, Workload, median_seconds, resident_peak, seconds
from jaxpure.errors import RunError
from jaxpure.inputs.models import as_score

Network = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""An exported network, which accepts NCHW states and a time for each state."""

TOLERANCE = 1e-4
"""The relative L2 error of the score that `parity` allows. bfloat16 is far outside it."""
_CHECKED_TIME = 0.5


def _onnxruntime(path: Path, threads: int) -> Network:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It would otherwise report its use to its maker.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # Its own choice ignores the processors that the process is confined to.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x, t: session.run(None, {"x": x, "t": t})[0]


def _openvino(path: Path, threads: int) -> Network:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Without it, OpenVINO reports nothing.
    import openvino

    # By default it computes in bfloat16 where the processor has that.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda x, t: request.infer({"x": x, "t": t})[0]


_LOADERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


class _Exportable(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return output_tensor(self.module, x, t)


class Export(NamedTuple):
    """The chain for an exported network, the export's time, and jaxpure's `score` at some NCHW `states`."""

    chain: TorchChain
    seconds: float
    states: np.ndarray
    score: np.ndarray


def export(workload: Workload, batch: int, path: Path) -> Export:
    """Write the reference as an ONNX file with a fixed batch, which lets a runtime plan for its shapes."""
    jax.config.update("jax_platforms", "cpu")
    model, file = workload.open_model()
    module = _Exportable(reference_module(model, file, workload.reference)[0]).eval()
    states = np.random.default_rng(0).standard_normal((batch, *state_shape(model)), np.float32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        inputs = torch.from_numpy(states), torch.ones(batch)
        elapsed = seconds(lambda: torch.onnx.export(module, inputs, path, input_names=["x", "t"], verbose=False))
    ours = jax.jit(lambda score, x: score(x, _CHECKED_TIME))(as_score(model, "float32"), np.moveaxis(states, 1, -1))
    return Export(TorchChain(model), elapsed, states, np.moveaxis(np.asarray(ours), -1, 1))


def _score_error(step: TorchStep, exported: Export) -> float:
    """The relative L2 error of the score that the timed step applies: x' = x + β (x / 2 + score) / 1000."""
    x, beta = torch.from_numpy(exported.states), 0.1 + 19.9 * _CHECKED_TIME
    score = (step(x, torch.tensor(_CHECKED_TIME), torch.zeros_like(x)) - x) * 1000 / beta - x / 2
    return float(np.linalg.norm(score.numpy() - exported.score) / np.linalg.norm(exported.score))


def _call(network: Network, x: Tensor, t: Tensor) -> Tensor:
    return torch.from_numpy(network(x.contiguous().numpy(), t.contiguous().numpy()))


def _measure_batch(workload: Workload, batch: int, threads: int, timer: Timer) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "network.onnx")
        exported = isolated(export, workload, batch, path)  # So this process's peak memory is the runtime's.
        start = time.perf_counter()
        network = _LOADERS[workload.implementation](path, threads)
        loading = time.perf_counter() - start
        step = functools.partial(exported.chain.step, functools.partial(_call, network))
        if not (error := _score_error(step, exported)) <= TOLERANCE:
            raise RunError(
                f"the runtime's score differs from jaxpure's by {error:.1e} in relative L2, "
                f"but at most {TOLERANCE:.0e} is allowed"
            )
        elapsed = timer(chain_task(workload, step, torch.rand(exported.states.shape)))
    return {
        "batch": batch,
        "devices": 1,
        "evals_per_s": workload.evaluations(batch) / elapsed,
        "compile_s": exported.seconds + loading,
        "peak_bytes": resident_peak(),
        "score_error": error,
    }


def measure(workload: Workload, timer: Timer = median_seconds) -> Iterator[dict[str, float]]:
    """Yield a row per batch size. A runtime gets as many threads as PyTorch, and its score must match jaxpure's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # PyTorch only adds up the step, and its idle threads would spin on the runtime's cores.
    try:
        for batch in workload.batches:
            yield _measure_batch(workload, batch, threads, timer)
    finally:
        torch.set_num_threads(threads)
