"""Time the input gradient of classifiers translated from PyTorch, against eager PyTorch and jaxpure's own ports."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxpure
from benchmarks.first_call import MODELS, timm_model
from jaxpure.checks.workload import seconds

ROUNDS = 9
RESNETS = ("ResNet-56", "ResNet-50")
MEAN, STD = 0.5, 0.25
PAUSE = 0.3
"""The seconds before each timed call. PyTorch's threads spin after their work, and would slow the next side."""


class Block(nn.Module):
    """Convolutions of the given sizes and widths, under the names that published checkpoints have."""

    def __init__(self, sizes: tuple[int, ...], widths: tuple[int, ...], stride: int) -> None:
        super().__init__()
        self.depth = len(sizes)
        for index, size in enumerate(sizes):
            own = stride if index == sizes.index(3) else 1
            self.add_module(f"conv{index + 1}", nn.Conv2d(*widths[index : index + 2], size, own, size // 2, bias=False))
            self.add_module(f"bn{index + 1}", nn.BatchNorm2d(widths[index + 1]))
        projection = [nn.Conv2d(widths[0], widths[-1], 1, stride, bias=False), nn.BatchNorm2d(widths[-1])]
        self.downsample = nn.Sequential(*projection * (widths[0] != widths[-1]))

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for index in range(1, self.depth + 1):
            h = self.get_submodule(f"bn{index}")(self.get_submodule(f"conv{index}")(h.relu() if index > 1 else h))
        return (h + self.downsample(x)).relu()


class ResNet(nn.Module):
    """CIFAR's ResNet-56, or ImageNet's ResNet-50."""

    def __init__(self, imagenet: bool) -> None:
        super().__init__()
        first, depths = (64, (3, 4, 6, 3)) if imagenet else (16, (9, 9, 9))
        self.conv1 = nn.Conv2d(3, first, *((7, 2, 3) if imagenet else (3, 1, 1)), bias=False)
        self.bn1, self.pool, width = nn.BatchNorm2d(first), nn.MaxPool2d(3, 2, 1) if imagenet else nn.Identity(), first
        for stage, depth in enumerate(depths):
            inner, blocks = first << stage, []
            sizes, widths = ((1, 3, 1), (inner, inner, 4 * inner)) if imagenet else ((3, 3), (inner, inner))
            for index in range(depth):
                blocks.append(Block(sizes, (width, *widths), 2 if stage and not index else 1))
                width = widths[-1]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(width, 1000 if imagenet else 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.pool(self.bn1(self.conv1(x)).relu())
        for name, stage in self.named_children():
            h = stage(h) if name.startswith("layer") else h
        return self.fc(h.mean((2, 3)))


@jax.jit
def gradient(logits: Callable[..., Any], x: jax.Array) -> jax.Array:
    return jax.grad(lambda x: jax.nn.log_softmax(logits(x))[:, 0].sum())(x)


def eager_gradient(module: nn.Module, x: Tensor) -> np.ndarray:
    leaf = x.detach().requires_grad_()
    (found,) = torch.autograd.grad(module((leaf - MEAN) / STD).log_softmax(1)[:, 0].sum(), leaf)
    return found.movedim(1, 3).cpu().numpy()


def seconds_after_pause(run: Callable[[], object]) -> float:
    time.sleep(PAUSE)
    return seconds(run)


def compare(name: str, module: nn.Module, shape: tuple[int, ...]) -> None:
    """The sides take turns, so that a slow spell of the machine meets all of them."""
    module.eval().requires_grad_(False)
    normalisation: dict[str, Any] = {"mean": [MEAN], "std": [STD]}
    sides = {"translated": jaxpure.load_classifier(module, **normalisation)}
    if isinstance(module, ResNet):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(module.state_dict(), Path(folder, "weights.pt"))
            sides["built-in port"] = jaxpure.load_classifier(Path(folder, "weights.pt"), **normalisation)
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    sides["--in-torch"] = jaxpure.load_classifier(module.to(device), in_torch=True, **normalisation)
    x = jax.random.uniform(jax.random.key(0), shape)
    images = torch.tensor(np.asarray(x), device=device).movedim(3, 1).contiguous()
    work = {"eager PyTorch": lambda: eager_gradient(module, images)}
    work |= {side: lambda logits=logits: np.asarray(gradient(logits, x)) for side, logits in sides.items()}
    results = [run() for run in work.values()]
    times = np.array([[seconds_after_pause(run) for run in work.values()] for _ in range(ROUNDS)])
    print(f"{name}, batch {len(x)}, on {jax.devices()[0].device_kind}")
    for side, result, own in zip(work, results, times.T, strict=True):
        ratios, error = times[:, 0] / own, np.linalg.norm(result - results[0]) / np.linalg.norm(results[0])
        speed = f"{statistics.median(ratios):.2f} times as fast as eager ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {side}: {1000 * statistics.median(own):.0f} ms, {speed}, relative L2 {error:.0e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "ResNet-56, ResNet-50, or the timm names of models for 224x224 images."
    parser.add_argument("models", nargs="*", default=(*RESNETS, *MODELS), help=names)
    parser.add_argument("--batch", type=int, help="Default: 8 on a CPU, otherwise 64. ResNet-56 uses 8 times this.")
    arguments = parser.parse_args()
    batch = arguments.batch or (8 if jax.default_backend() == "cpu" else 64)
    for name in arguments.models:
        torch.manual_seed(0)
        module = ResNet(imagenet=name == "ResNet-50") if name in RESNETS else timm_model(name)
        compare(name, module, (8 * batch, 32, 32, 3) if name == "ResNet-56" else (batch, 224, 224, 3))


if __name__ == "__main__":
    main()
