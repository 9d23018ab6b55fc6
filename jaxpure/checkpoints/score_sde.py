"""score_sde's NCSN++ and DDPM++, from its PyTorch port and from its own Flax checkpoints."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable, encoder_levels, indices, size_attending_at_16
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig

_FLAX_KINDS = {
    "ResBlock": "ResnetBlockBigGANpp",
    "Attention": "AttnBlockpp",
    "PyramidDown": "Downsample",
    "Conv": "Conv",
    "GroupNorm": "GroupNorm",
}
FLAX_MARKER = "ResnetBlockBigGANpp_0."
NCSNPP_GUESSES = ("image_size", "fir", "schedule", "prediction")


def ncsnpp_table(config: NCSNppConfig) -> KeyTable:
    """The key table for score_sde's PyTorch port."""
    first = int(config.fourier)
    return KeyTable(
        outer={
            "frequencies": "all_modules.0.W",
            "time.dense1": f"all_modules.{first}",
            "time.dense2": f"all_modules.{first + 1}",
        },
        inner={
            "ResBlock.norm1": "GroupNorm_0",
            "ResBlock.conv1": "Conv_0",
            "ResBlock.time": "Dense_0",
            "ResBlock.norm2": "GroupNorm_1",
            "ResBlock.conv2": "Conv_1",
            "ResBlock.shortcut": "Conv_2",
            "Attention.norm": "GroupNorm_0",
            "Attention.qkv": "NIN_0 NIN_1 NIN_2",
            "Attention.out": "NIN_3",
            "PyramidDown.conv": "Conv2d_0",
        },
    )


def flax_table(config: NCSNppConfig) -> KeyTable:
    """The key table for score_sde's Flax checkpoints, which number the modules of each kind in order of use."""
    network, counts = NCSNpp(config), collections.defaultdict[str, Any](itertools.count)
    kinds = [_FLAX_KINDS[type(block).__name__] for block in network.blocks]
    return dataclasses.replace(
        ncsnpp_table(config),
        outer={"frequencies": "GaussianFourierProjection_0.W", "time.dense1": "Dense_0", "time.dense2": "Dense_1"},
        blocks={name: f"{kind}_{next(counts[kind])}" for name, kind in zip(network.names, kinds, strict=True)},
    )


def _levels(tensors: Tensors, blocks: list[str], attends: list[bool]) -> dict[str, Any]:
    """The encoder's levels, from the names of all residual blocks and whether attention follows each block."""
    shapes = [tensors[f"{block}.Conv_0.weight"].shape for block in blocks]
    # The encoder and the two middle blocks end at the first block that reads a skip, being wider going in
    # than its predecessor coming out. The decoder has one more block per level than the encoder.
    encoder = next(index for index, (cout, cin, _, _) in enumerate(shapes) if cin > shapes[max(index - 1, 0)][0]) - 2
    return encoder_levels([shape[0] for shape in shapes[:encoder]], attends[:encoder], len(blocks) - 2 * encoder - 2)


def _build(tensors: Tensors, hints: Mapping[str, Any], first: str, fourier: bool, levels: dict[str, Any]) -> NCSNpp:
    pyramid = any(".Conv2d_0." in key for key in tensors)
    config = NCSNppConfig(
        image_size=hints.get("image_size", size_attending_at_16(levels["attention_levels"])),
        channels=tensors[f"{first}.weight"].shape[1],
        fir=hints.get("fir", pyramid),  # Every published configuration filters exactly when it has the pyramid.
        pyramid=pyramid,
        fourier=fourier,
        **levels,
    )
    return NCSNpp(config)


def ncsnpp(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty NCSN++ or DDPM++ that fits the tensors."""
    fourier = "all_modules.0.W" in tensors
    blocks = indices(tensors, r"all_modules\.(\d+)\.(?:Conv_[01]|Dense_0)\.")
    attention = indices(tensors, r"all_modules\.(\d+)\.NIN_")
    levels = _levels(tensors, [f"all_modules.{i}" for i in blocks], [i + 1 in attention for i in blocks])
    network = _build(tensors, hints, f"all_modules.{2 + fourier}", fourier, levels)
    return Model(network, assumed=NCSNPP_GUESSES)


def _attention_levels(tensors: Tensors, widths: tuple[int, ...], blocks: int, image_size: int) -> tuple[int, ...]:
    """The levels with attention, inferred from its widths. If those are ambiguous, attention starts at 16x16."""
    found = [len(tensors[f"AttnBlockpp_{index}.NIN_0.b"]) for index in indices(tensors, r"AttnBlockpp_(\d+)\.")]
    count = (len(found) - 1) // (blocks + 1)
    runs = (tuple(range(first, first + count)) for first in range(len(widths) - count + 1))
    fitting = {levels for levels in runs if [widths[level] for level in levels] == found[: count * blocks : blocks]}
    if len(fitting) > 1:
        fitting = {levels for levels in fitting if size_attending_at_16(levels) == image_size}
    if not fitting:
        raise InputError(
            f"for images of {image_size}x{image_size}, no level at 16x16 has the width of its attention layers, so "
            "their position cannot be inferred. Give the size of its training images with --image-size."
        )
    return fitting.pop()


def flax_ncsnpp(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty NCSN++ or DDPM++ that fits the tensors of a Flax checkpoint."""
    blocks = [f"ResnetBlockBigGANpp_{index}" for index in indices(tensors, r"ResnetBlockBigGANpp_(\d+)\.")]
    levels = _levels(tensors, blocks, [False] * len(blocks))
    attention = _attention_levels(tensors, levels["widths"], levels["blocks"], hints.get("image_size", 32))
    fourier = "GaussianFourierProjection_0.W" in tensors
    network = _build(tensors, hints, "Conv_0", fourier, levels | {"attention_levels": attention})
    return Model(network, assumed=(*NCSNPP_GUESSES, "attention_levels"))
