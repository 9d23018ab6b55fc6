"""The input gradient of a ResNet that is translated from PyTorch, beside our own port of it and the module in torch."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxpure
from jaxpure.checks.workload import seconds

ROUNDS = 9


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


def compare(name: str, module: nn.Module, shape: tuple[int, ...]) -> None:
    """The sides take turns, so that a slow spell of the machine meets all of them."""
    normalisation: dict[str, Any] = {"mean": [0.5], "std": [0.25]}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(module.state_dict(), Path(folder, "weights.pt"))
        sides = {"our port": jaxpure.load_classifier(Path(folder, "weights.pt"), **normalisation)}
    sides["translated"] = jaxpure.load_classifier(module, **normalisation)
    on_device = module.cuda() if jax.default_backend() == "gpu" and torch.cuda.is_available() else module
    sides["in torch"] = jaxpure.load_classifier(on_device, in_torch=True, **normalisation)
    x = jax.random.uniform(jax.random.key(0), shape)
    work = {side: lambda logits=logits: np.asarray(gradient(logits, x)) for side, logits in sides.items()}
    first = {side: seconds(run) for side, run in work.items()}
    times = np.array([[seconds(run) for run in work.values()] for _ in range(ROUNDS)])
    ours = work["our port"]()
    print(f"{name}, batch {len(x)}, on {jax.devices()[0].device_kind}")
    for (side, run), own in zip(work.items(), times.T, strict=True):
        ratio, error = statistics.median(own / times[:, 0]), np.linalg.norm(run() - ours) / np.linalg.norm(ours)
        timing = f"{1000 * statistics.median(own):.0f} ms, {ratio:.2f} of the port's, first call {first[side]:.0f} s"
        print(f"  {side}: {timing}, relative L2 from the port's gradient {error:.0e}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    more = 1 if jax.default_backend() == "cpu" else 8
    compare("ResNet-56", ResNet(imagenet=False), (64 * more, 32, 32, 3))
    compare("ResNet-50", ResNet(imagenet=True), (8 * more, 224, 224, 3))


if __name__ == "__main__":
    main()
