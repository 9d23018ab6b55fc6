"""Comparing a translation with the module itself: outputs and input gradients, under the same draws."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxpure.pytorch.exporting import operator_name
from jaxpure.pytorch.generators import seed_all, seeded
from jaxpure.pytorch.gradients import pull_back
from jaxpure.pytorch.operators.table import RANDOM
from jaxpure.pytorch.program import Untranslatable
from jaxpure.pytorch.trial import Shape, Trial, examples, output_error

GRADIENT_TOLERANCE = 5e-3
MAX_OPERATORS = 20_000
_DRAWING = {name.split(".")[0] for name in RANDOM}


class _Recorder(TorchDispatchMode):
    """Keeps what each random operator returns, and counts all operators."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[np.ndarray] = []
        self.operators = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        self.operators += 1
        if operator_name(function).split(".")[0].removesuffix("_") in _DRAWING:
            self.draws.append(output.detach().numpy().copy())
        return output


class Example(NamedTuple):
    """What the module did with one image. Arrays are NHWC. `gradient` is None if autograd finds none."""

    inputs: list[np.ndarray]
    draws: list[np.ndarray]
    output: np.ndarray
    cotangent: np.ndarray
    gradient: np.ndarray | None


def _nhwc(tensor: Tensor) -> np.ndarray:
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).detach().numpy()


def _example(trial: Trial, index: int, x: Tensor, *times: Tensor) -> Example:
    with seeded(trial.generators, index), torch.set_grad_enabled(trial.caller.form.needs_autograd), _Recorder() as seen:
        output = trial.caller(x, *times)
    if seen.operators > MAX_OPERATORS:
        raise Untranslatable(
            f"runs {seen.operators:,} operators a call; the limit is {MAX_OPERATORS:,}, since exporting unrolls loops."
        )
    cotangent = torch.from_numpy(np.random.default_rng(index).standard_normal(output.shape, np.float32))

    def again(x: Tensor) -> list[Tensor]:
        seed_all(trial.generators, index)
        return [trial.caller(x, *times)]

    with seeded(trial.generators, index):
        (gradient,) = pull_back(again, [x], [cotangent])
    inputs = [_nhwc(x), *(s.numpy() for s in times)]
    return Example(inputs, seen.draws, _nhwc(output), _nhwc(cotangent), None if gradient is None else _nhwc(gradient))


def record(trial: Trial, shape: Shape) -> list[Example]:
    """The module on each of the trial's images."""
    return [_example(trial, index, *inputs) for index, inputs in enumerate(examples(trial.caller.role, shape))]


@dataclasses.dataclass(frozen=True)
class Agreement:
    """The worst image's `output_error`, and the median image's relative L2 error of the gradient, if there is one.

    A wrong derivative shows in every image. A ReLU that rounding flips shows in one, and can exceed the tolerance.
    """

    output: float
    gradient: float | None


def _gradient_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    if not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
        return np.inf
    ours, theirs = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30))


def compare(translation: Callable[..., Any], weights: Any, recorded: list[Example]) -> Agreement:
    """`translation(weights, draws, x, *times)` takes the module's draws in place of a key."""

    @jax.jit
    def run(weights: Any, example: Example) -> tuple[Any, Any]:
        x, *times = example.inputs
        output, pull = jax.vjp(lambda x: translation(weights, example.draws, x, *times), x)
        return output, None if example.gradient is None else pull(example.cotangent)[0]

    pairs = [(jax.device_get(run(weights, example)), example) for example in recorded]
    outputs = [output_error(output, example.output) for (output, _), example in pairs]
    gradients = [
        _gradient_error(ours, example.gradient) for (_, ours), example in pairs if example.gradient is not None
    ]
    return Agreement(float(np.max(outputs)), float(np.median(gradients)) if gradients else None)
