"""Counting how often a PyTorch purifier passes an image through its network."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn


def _weights_of(layer: nn.Module) -> int:
    """The number of values in the layer's own matrices and filters."""
    return sum(parameter.numel() for parameter in layer.parameters(recurse=False) if parameter.ndim > 1)


def _of_most_weights(passes: dict[nn.Module, float]) -> int:
    """The median count, weighted by the layers' sizes, so that a small guide or a shared layer does not decide it."""
    left = sum(map(_weights_of, passes)) / 2
    for layer in sorted(passes, key=passes.__getitem__, reverse=True):
        if (left := left - _weights_of(layer)) <= 0:
            return round(passes[layer])
    return 0


@contextlib.contextmanager
def counting_passes(images: int) -> Iterator[Callable[[], int]]:
    """Count passes within the context, for a call on `images` images. It yields a function giving passes per image.

    A backward pass that the module runs itself counts too, and so do the copies of an image in a convolution's batch.
    """
    passes: dict[nn.Module, float] = collections.defaultdict(float)

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        if not (isinstance(output, Tensor) and _weights_of(layer)):
            return
        is_convolution = any(parameter.ndim == 4 for parameter in layer.parameters(recurse=False))
        copies = len(output) / images if is_convolution and output.ndim == 4 else 1

        def add(gradient: Tensor | None = None) -> None:
            passes[layer] += copies

        add()
        if output.requires_grad:
            output.register_hook(add)

    with nn.modules.module.register_module_forward_hook(count):
        yield lambda: _of_most_weights(passes)
