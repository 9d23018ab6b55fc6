"""The reverse process in PyTorch, written from the formulas and independent of jaxpure's sampler. It imports torch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxpure.checkpoints.model import Model
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.models.schedules import CONTINUOUS, Schedule

Network = Callable[..., Any]


def output_tensor(module: Network, *inputs: Tensor) -> Tensor:
    """The module's output tensor; diffusers wraps it in an object."""
    output = module(*inputs)
    return getattr(output, "sample", output)


def deviation_at(s: Tensor) -> Tensor:
    """The noise's standard deviation σ(s) at time s."""
    return (-torch.expm1(-0.1 * s - 9.95 * s**2)).sqrt()


def noised(x: Tensor, horizon: int, z: Tensor) -> Tensor:
    """Add the noise z to states in [-1, 1], at the level of the horizon."""
    s = horizon / 1000
    signal = math.exp(-0.1 * s - 9.95 * s**2)
    return math.sqrt(signal) * x + math.sqrt(1 - signal) * z


class TorchChain:
    """Reverse steps for a PyTorch network of the model's family and schedule. It does not hold the model's weights."""

    def __init__(self, model: Model | TorchModel, device: str = "cpu") -> None:
        self.architecture, self.schedule, self.fourier = "ddpm", Schedule(), False
        if isinstance(model, Model) and model.schedule:
            self.architecture, self.schedule = model.architecture, model.schedule
            self.fourier = getattr(model.network.config, "fourier", False)
        if self.schedule.name not in CONTINUOUS:
            self.log_ratios = torch.tensor(self.schedule.log_ratios(), dtype=torch.float32, device=device)

    def _time(self, s: Tensor) -> Tensor:
        return 999 * s if self.architecture == "ncsnpp" else (1000 * s - 1).clamp(0, 999)

    def _table_time(self, ratio: Tensor) -> Tensor:
        index = ((ratio.log() - self.log_ratios[:-1]) / self.log_ratios.diff()).clamp(0, 1).sum()
        return index * 1000 / self.schedule.steps if self.architecture == "iddpm" else index

    def _noise(self, module: Network, x: Tensor, s: Tensor, sigma: Tensor) -> Tensor:
        def network(state: Tensor, t: Tensor) -> Tensor:
            return output_tensor(module, state, t.expand(len(x)))[:, : x.shape[1]]

        if self.schedule == Schedule():  # The benchmark times this, so it computes nothing that it does not need.
            return network(x, self._time(s))
        alpha = torch.exp(-0.05 * s - 4.975 * s**2)
        ratio = sigma / alpha
        if self.schedule.name == "edm":
            return (x / alpha - network(x / alpha, ratio)) / ratio
        if self.schedule.name == "ve":
            level = (ratio / 2).clamp(0.01, 50)
            if self.fourier:
                return -ratio / 2 * network((x / alpha + 1) / 2, level)
            return -ratio / 2 * network(x / alpha, 999 * (50 / level).log() / math.log(5000)) / level
        if self.schedule.name == "sub-vp":
            integral = 2 * (ratio / 2).asinh()
            own = 2 * integral / (0.1 + (0.01 + 39.8 * integral).sqrt())
            return network(x / alpha * (-integral / 2).exp(), self._time(own))
        output = network(x, self._time(s) if self.schedule.is_the_samplers else self._table_time(ratio))
        if self.schedule.prediction == "v":
            return sigma * x + alpha * output
        return (x - alpha * output) / sigma if self.schedule.prediction == "x0" else output

    def step(self, module: Network, x: Tensor, s: Tensor, z: Tensor) -> Tensor:
        """One Euler-Maruyama step of 0.001 from time s."""
        beta, sigma = 0.1 + 19.9 * s, deviation_at(s)
        return x + beta * (x / 2 - self._noise(module, x, s, sigma) / sigma) * 0.001 + (beta * 0.001).sqrt() * z
