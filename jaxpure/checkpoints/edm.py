"""Reading EDM's DDPM++ from its pickle or from its state dict."""

from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.edm_files import SIGMA_DATA, SUPPORTED
from jaxpure.checkpoints.keys import KeyTable, indices
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.edm import EDM, EDMConfig

_UNSUPPORTED = {
    "out_conv.weight": "it is a DhariwalUNet",
    "map_label.weight": "it is class-conditional",
    "map_noise.freqs": "it has Fourier embeddings",
}


def edm_table(config: EDMConfig) -> KeyTable:
    """The key table for EDM's DDPM++."""
    return KeyTable(
        outer={"time.dense1": "map_layer0", "time.dense2": "map_layer1", "augment": "map_augment"},
        inner={
            "ResBlock.norm1": "norm0",
            "ResBlock.conv1": "conv0",
            "ResBlock.time": "affine",
            "ResBlock.norm2": "norm1",
            "ResBlock.conv2": "conv1",
            "ResBlock.shortcut": "skip",
            "Attention.norm": "norm2",
            "Attention.out": "proj",
        },
        attention_unit_axes=2,
        qkv_order="interleaved",
        not_weights=rf"{SIGMA_DATA}|.*\.resample_filter",
    )


def edm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty EDM denoiser that fits the tensors. A state dict does not record the U-Net's preconditioning."""
    for key, tensor in tensors.items():
        if key in _UNSUPPORTED:
            raise InputError(f"{_UNSUPPORTED[key]}. {SUPPORTED}")
        if key.endswith(".resample_filter") and tensor.ravel().tolist() != [0.25] * 4:
            raise InputError(f"its resampling filter {key} is not the mean of 2x2 pixels. {SUPPORTED}")
    sides = indices(tensors, r"enc\.(\d+)x")[::-1]
    levels = [f"enc.{side}x{side}" for side in sides]
    first_width, channels, _, _ = tensors[f"{levels[0]}_conv.weight"].shape
    config = EDMConfig(
        image_size=sides[0],
        channels=channels,
        first_width=first_width,
        widths=tuple(len(tensors[f"{level}_block0.conv0.bias"]) for level in levels),
        blocks=len(indices(tensors, rf"{levels[0]}_block(\d+)\.")),
        attention_levels=tuple(index for index, level in enumerate(levels) if f"{level}_block0.qkv.weight" in tensors),
        augmentations=tensors["map_augment.weight"].shape[1] if "map_augment.weight" in tensors else 0,
        sigma_data=float(tensors.get(SIGMA_DATA, EDMConfig.sigma_data)),
    )
    return Model(EDM(config), assumed=() if SIGMA_DATA in tensors else ("sigma_data", "schedule"))
