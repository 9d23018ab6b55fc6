"""Comparing a translation with the module itself: outputs and input gradients, under the same noise samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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
from jaxpure.pytorch.ties import BLACK, Jitter, tied_examples
from jaxpure.pytorch.trial import OUTPUT_TOLERANCE, Shape, Trial, examples, output_error
from jaxpure.pytorch.values import Weights

GRADIENT_TOLERANCE = 5e-3
MAX_OPERATORS = 20_000
NOISE = "images of random noise"
_JITTER_MARGIN = 4
_RANDOM_NAMES = {name.split(".")[0] for name in RANDOM}


class TooLong(Untranslatable):
    """The module runs so many operators that exporting it would take too long."""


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
                raise Untranslatable(
                    "seeds its own noise or uses its own torch.Generator, but a translation would draw fresh noise "
                    "instead."
                )
            self.noise_samples.append(output.detach().numpy().copy())
        return output


class Outcome(NamedTuple):
    """An output and an input gradient, as NHWC arrays. `gradient` is None if autograd finds none."""

    output: np.ndarray
    gradient: np.ndarray | None


class Example(NamedTuple):
    """What the module did with one image. `jittered` runs it again, as if its sums were rounded differently."""

    description: str
    inputs: list[np.ndarray]
    noise_samples: list[np.ndarray]
    cotangent: np.ndarray
    outcome: Outcome
    jittered: Callable[[], Outcome]


def _nhwc(tensor: Tensor) -> np.ndarray:
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).detach().numpy()


def _record_example(trial: Trial, index: int, description: str, x: Tensor, *times: Tensor) -> Example:
    with seeded(trial.generators, index), torch.set_grad_enabled(trial.caller.form.needs_autograd), _Recorder() as seen:
        output = trial.caller(x, *times)
    if seen.operators > MAX_OPERATORS:
        raise TooLong(
            f"runs {seen.operators:,} operators per call, but at most {MAX_OPERATORS:,} can be translated, because "
            "exporting unrolls loops."
        )
    cotangent = torch.from_numpy(np.random.default_rng(index).standard_normal(output.shape, np.float32))

    def run(mode: Callable[[], Any]) -> Outcome:
        outputs = []

        def forward(x: Tensor) -> list[Tensor]:
            seed_all(trial.generators, index)
            with mode(), FloorDivisionAsDiv() if seen.floor_divides else contextlib.nullcontext():
                outputs.append(trial.caller(x, *times))
            return outputs[-1:]

        try:
            with seeded(trial.generators, index):
                (gradient,) = pull_back(forward, [x], [cotangent])
        except Exception as error:  # The user's code may raise anything.
            raise Untranslatable(f"fails in PyTorch's own backward pass. {cause_of(error)}") from error
        return Outcome(_nhwc(outputs[0]), None if gradient is None else _nhwc(gradient))

    inputs = [_nhwc(x), *(s.numpy() for s in times)]
    outcome = Outcome(_nhwc(output), run(contextlib.nullcontext).gradient)
    jittered = functools.cache(lambda: run(Jitter))
    return Example(description, inputs, seen.noise_samples, _nhwc(cotangent), outcome, jittered)


def record(trial: Trial, shape: Shape) -> list[Example]:
    """Run the module on each image of noise, and record its noise samples, output and gradient."""
    images = examples(trial.caller.role, shape)
    return [_record_example(trial, index, NOISE, *inputs) for index, inputs in enumerate(images)]


def record_ties(trial: Trial, shape: Shape) -> list[Example]:
    """Record the module on the images with ties. A failure on the black image is ignored, as no data set needs it."""
    recorded = []
    for index, (description, inputs) in enumerate(tied_examples(trial.caller.role, shape).items()):
        try:
            recorded.append(_record_example(trial, index, description, *inputs))
        except Untranslatable:
            raise
        except Exception as error:  # The user's code may raise anything, and a translation would not fail.
            if description != BLACK:
                raise Untranslatable(f"fails in PyTorch on {description}. {cause_of(error)}") from error
    return recorded


class Agreement(NamedTuple):
    """How far a translation is from its module, at most, over the test images.

    `output` is the largest `output_error`. `gradient` is the largest error of the gradient in relative L2, or None if
    the module does not have a gradient. `output_on` and `gradient_on` describe the images that gave these errors.
    """

    output: float
    gradient: float | None
    output_on: str = NOISE
    gradient_on: str = NOISE


def _gradient_error(ours: Any, theirs: np.ndarray) -> float:
    if not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
        return np.inf
    ours, theirs = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-30))


def _output_errors(output: np.ndarray, example: Example) -> Iterator[float]:
    """Yield the error if it is meaningful. On a black image, a normalisation amplifies rounding or divides by 0."""
    theirs = example.outcome.output
    if example.description != NOISE and not np.isfinite(theirs).all():
        return
    error = np.nan_to_num(output_error(output, theirs), nan=np.inf, posinf=np.inf)
    may_be_rounding = example.description == BLACK and OUTPUT_TOLERANCE < error < np.inf
    if not (may_be_rounding and error <= _JITTER_MARGIN * output_error(example.jittered().output, theirs)):
        yield float(error)


def _gradient_errors(gradient: np.ndarray, example: Example) -> Iterator[float]:
    """Yield the error if it is meaningful. After a convolution of a flat region, rounding decides the maximum."""
    theirs, is_tied = example.outcome.gradient, example.description != NOISE
    if theirs is None or (is_tied and not (np.isfinite(theirs).all() and np.isfinite(example.outcome.output).all())):
        return
    error = _gradient_error(gradient, theirs)
    may_be_rounding = is_tied and GRADIENT_TOLERANCE < error < np.inf
    if not (may_be_rounding and error <= _JITTER_MARGIN * _gradient_error(example.jittered().gradient, theirs)):
        yield error


def _worst(errors: list[tuple[float, str]]) -> tuple[float, str]:
    """The largest error and its image. Random noise is named if its error is half as large, which rules out ties."""
    largest, description = max(errors)
    return largest, NOISE if any(2 * error >= largest for error, on in errors if on == NOISE) else description


def compare(program: Program, weights: Weights, precision: str, recorded: list[Example]) -> Agreement:
    """Run the program on the recorded examples, with the module's own noise samples, and measure its errors."""
    if any(len(example.noise_samples) != program.random_calls for example in recorded):
        raise Untranslatable(
            "draws a different number of random tensors when it is exported than when it runs normally."
        )
    has_gradient = any(example.outcome.gradient is not None for example in recorded)

    @jax.jit
    def run(weights: Weights, inputs: Any, noise_samples: Any, cotangent: Any) -> tuple[Any, Any]:
        (x, *times), values = inputs, weights.values(precision)
        output, pull = jax.vjp(lambda x: program(values, lambda index, _: noise_samples[index], x, *times), x)
        return output, pull(cotangent)[0] if has_gradient else None

    outputs, gradients = [], []
    for example in recorded:
        output, gradient = jax.device_get(run(weights, example.inputs, example.noise_samples, example.cotangent))
        outputs += [(error, example.description) for error in _output_errors(output, example)]
        gradients += [(error, example.description) for error in _gradient_errors(gradient, example)]
    output, output_on = _worst(outputs)
    gradient, gradient_on = _worst(gradients) if gradients else (None, NOISE)
    return Agreement(output, gradient, output_on, gradient_on)
