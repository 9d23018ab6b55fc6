"""Comparing a translation with the module itself: outputs and input gradients, under the same noise samples."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxpure.errors import cause_of
from jaxpure.pytorch.exporting import operator_name
from jaxpure.pytorch.generators import seed_all, seeded
from jaxpure.pytorch.gradients import pull_back
from jaxpure.pytorch.operators.table import RANDOM
from jaxpure.pytorch.program import Program, Untranslatable
from jaxpure.pytorch.straight_through import FloorDivisionAsDiv
from jaxpure.pytorch.trial import Shape, Trial, examples, output_error
from jaxpure.pytorch.values import Weights

GRADIENT_TOLERANCE = 5e-3
MAX_OPERATORS = 20_000
_RANDOM_NAMES = {name.split(".")[0] for name in RANDOM}


class _Recorder(TorchDispatchMode):
    """Records what each random operator returns, and counts all operators."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._seed = torch.initial_seed()
        self.noise_samples: list[np.ndarray] = []
        self.operators = 0
        self.floor_divides = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        self.operators += 1
        self.floor_divides |= operator_name(function).startswith("floor_divide")
        if operator_name(function).split(".")[0].removesuffix("_") in _RANDOM_NAMES:
            if (kwargs or {}).get("generator") is not None or torch.initial_seed() != self._seed:
                raise Untranslatable("seeds its own noise, which a translation would draw afresh.")
            self.noise_samples.append(output.detach().numpy().copy())
        return output


class Example(NamedTuple):
    """What the module did with one image. Arrays are NHWC. `gradient` is None if autograd finds none."""

    inputs: list[np.ndarray]
    noise_samples: list[np.ndarray]
    output: np.ndarray
    cotangent: np.ndarray
    gradient: np.ndarray | None


def _nhwc(tensor: Tensor) -> np.ndarray:
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).detach().numpy()


def _record_example(trial: Trial, index: int, x: Tensor, *times: Tensor) -> Example:
    with seeded(trial.generators, index), torch.set_grad_enabled(trial.caller.form.needs_autograd), _Recorder() as seen:
        output = trial.caller(x, *times)
    if seen.operators > MAX_OPERATORS:
        raise Untranslatable(
            f"runs {seen.operators:,} operators a call; the limit is {MAX_OPERATORS:,}, since exporting unrolls loops."
        )
    cotangent = torch.from_numpy(np.random.default_rng(index).standard_normal(output.shape, np.float32))

    def forward(x: Tensor) -> list[Tensor]:
        seed_all(trial.generators, index)
        with FloorDivisionAsDiv() if seen.floor_divides else contextlib.nullcontext():
            return [trial.caller(x, *times)]

    try:
        with seeded(trial.generators, index):
            (gradient,) = pull_back(forward, [x], [cotangent])
    except Exception as error:  # The user's code may raise anything.
        raise Untranslatable(f"fails in PyTorch's own backward pass. {cause_of(error)}") from error
    inputs = [_nhwc(x), *(s.numpy() for s in times)]
    gradient = None if gradient is None else _nhwc(gradient)
    return Example(inputs, seen.noise_samples, _nhwc(output), _nhwc(cotangent), gradient)


def record(trial: Trial, shape: Shape) -> list[Example]:
    """Run the module on each example image, and record its noise samples, output and gradient."""
    return [_record_example(trial, index, *inputs) for index, inputs in enumerate(examples(trial.caller.role, shape))]


class Agreement(NamedTuple):
    """The worst image's `output_error`, and its gradient's error in relative L2 if the module has a gradient."""

    output: float
    gradient: float | None


def _gradient_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    if not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
        return np.inf
    ours, theirs = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30))


def compare(program: Program, weights: Weights, precision: str, recorded: list[Example]) -> Agreement:
    """Run the program on the recorded examples, with the module's own noise samples, and measure its errors."""
    if any(len(example.noise_samples) != program.random_calls for example in recorded):
        raise Untranslatable("makes other draws when it is exported than when it runs.")

    @jax.jit
    def run(weights: Weights, example: Any) -> tuple[Any, Any]:
        (x, *times), values = example.inputs, weights.values(precision)
        output, pull = jax.vjp(lambda x: program(values, lambda index, _: example.noise_samples[index], x, *times), x)
        return output, None if example.gradient is None else pull(example.cotangent)[0]

    pairs = [(jax.device_get(run(weights, example)), example) for example in recorded]
    outputs = [output_error(output, example.output) for (output, _), example in pairs]
    gradients = [
        _gradient_error(ours, example.gradient) for (_, ours), example in pairs if example.gradient is not None
    ]
    return Agreement(float(np.max(outputs)), float(np.max(gradients)) if gradients else None)
