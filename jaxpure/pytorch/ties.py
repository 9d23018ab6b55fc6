"""Test images with the ties, zeros and bounds that random noise lacks, and a test of whether rounding breaks a tie."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jaxpure.protocols import Role
from jaxpure.pytorch.trial import Shape, as_arguments

BLACK = "a black image"
_SUMMING = re.compile(
    r"conv|mm|linear|attention|norm|softmax|sum|mean|avg_pool|upsample_(bi|lin)|_aa|grid_sampler|_fft"
)
_PATCH = 6
"""The side of a patch of one colour. A small filter fits inside it."""
_JITTER = 1e-5
"""About ten times the rounding error of jaxpure's convolution, relative to the largest value."""


def tied_examples(role: Role, shape: Shape) -> dict[str, tuple[Tensor, ...]]:
    """The arguments of a call for three 8-bit images, by their descriptions. They are scaled as data sets are."""
    random, (height, width, channels) = np.random.default_rng(0), shape
    levels = random.permutation(np.resize(random.permutation(256), height * width * channels))
    levels = levels.reshape(channels, height, width)
    patches, top, left = 100 + levels % 4, height // 2, width // 2
    patches[:, :top, :left], patches[:, :top, left:] = 0, 255
    patches[:, top:, :left] = levels.repeat(_PATCH, 1)[:, : height - top].repeat(_PATCH, 2)[..., :left]
    images = {"an 8-bit image": levels, "an image with flat and saturated parts": patches, BLACK: 0 * levels}
    scaled = [torch.from_numpy(image[None].astype(np.uint8) / np.float32(255)) for image in images.values()]
    return dict(zip(images, as_arguments(role, scaled), strict=True))


class Jitter(TorchDispatchMode):
    """Adds noise to the result of each operator whose sums another implementation may round differently."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._random = np.random.default_rng(0)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = function(*args, **(kwargs or {}))
        output = outputs[0] if isinstance(outputs, tuple) else outputs
        is_sum = _SUMMING.search(str(function).replace("normal", "")) and isinstance(output, Tensor)
        if is_sum and (output.is_floating_point() or output.is_complex()) and output.numel():
            # A norm's errors follow the size of its input, and its output on a flat image is 0.
            sizes = [each.abs().float().max() for each in (output, args[0]) if each.numel()]
            parts = torch.view_as_real(output) if output.is_complex() else output
            noise = torch.from_numpy(np.asarray(self._random.random(parts.shape, np.float32)))
            parts.add_((2 * noise - 1) * _JITTER * max(sizes))
        return outputs
