"""The U-Nets of guided-diffusion (ADM) and of improved-diffusion, which share their names."""

from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable, encoder_levels, indices, size_attending_at_16
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM, IDDPM, ADMConfig, IDDPMConfig


def adm_table(config: ADMConfig | IDDPMConfig) -> KeyTable:
    """The key table for guided-diffusion and improved-diffusion."""
    return KeyTable(
        outer={"time.dense1": "time_embed.0", "time.dense2": "time_embed.2"},
        inner={
            "ResBlock.norm1": "in_layers.0",
            "ResBlock.conv1": "in_layers.2",
            "ResBlock.time": "emb_layers.1",
            "ResBlock.norm2": "out_layers.0",
            "ResBlock.conv2": "out_layers.3",
            "ResBlock.shortcut": "skip_connection",
            "Attention.out": "proj_out",
        },
        attention_unit_axes=1,
    )


def _config_fields(tensors: Tensors) -> dict[str, Any]:
    if "label_emb.weight" in tensors:
        raise InputError("it is class-conditional, and only unconditional models are supported.")
    entries = indices(tensors, r"input_blocks\.(\d+)\.")[1:]
    attention = indices(tensors, r"input_blocks\.(\d+)\.1\.")
    halving = indices(tensors, r"input_blocks\.(\d+)\.0\.op\.")
    doubling = indices(tensors, r"output_blocks\.(\d+)\.[12]\.(?:in_layers|conv)\.")
    widths = [len(tensors[f"input_blocks.{i}.0.{'op' if i in halving else 'in_layers.2'}.bias"]) for i in entries]
    levels = encoder_levels(widths, [entry in attention for entry in entries], len(doubling) + 1)
    return levels | {"channels": tensors["input_blocks.0.0.weight"].shape[1]}


def adm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty ADM U-Net that fits the tensors."""
    shape = _config_fields(tensors)
    size = hints.get("image_size", 4 << len(shape["widths"]))
    config = ADMConfig(image_size=size, head_width=hints.get("head_width", 64), **shape)
    return Model(ADM(config), assumed=("image_size", "head_width", "schedule"))


def iddpm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty improved-diffusion U-Net that fits the tensors."""
    shape = _config_fields(tensors)
    config = IDDPMConfig(
        image_size=hints.get("image_size", size_attending_at_16(shape["attention_levels"])),
        head_width=hints.get("head_width"),
        learned_variance=len(tensors["out.2.bias"]) != shape["channels"],
        **shape,
    )
    return Model(IDDPM(config), assumed=("image_size", *(() if config.head_width else ("heads",)), "schedule"))
