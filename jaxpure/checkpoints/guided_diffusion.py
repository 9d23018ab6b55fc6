"""The U-Nets of guided-diffusion (ADM) and of improved-diffusion, which have the same layer names."""

from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.diffusers_config import CLASS_CONDITIONAL
from jaxpure.checkpoints.keys import KeyTable, encoder_levels, indices, size_attending_at_16
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM, IDDPM, ADMConfig, IDDPMConfig

ADM_GUESSES = ("image_size", "attention_order", "heads", "schedule", "prediction")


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
        qkv_order=config.attention_order,
    )


def _config_fields(tensors: Tensors) -> dict[str, Any]:
    if "label_emb.weight" in tensors:
        raise InputError(CLASS_CONDITIONAL)
    entries = indices(tensors, r"input_blocks\.(\d+)\.")[1:]
    attention = indices(tensors, r"input_blocks\.(\d+)\.1\.")
    halving = indices(tensors, r"input_blocks\.(\d+)\.0\.op\.")
    doubling = indices(tensors, r"output_blocks\.(\d+)\.[12]\.(?:in_layers|conv)\.")
    widths = [len(tensors[f"input_blocks.{i}.0.{'op' if i in halving else 'in_layers.2'}.bias"]) for i in entries]
    levels = encoder_levels(widths, [entry in attention for entry in entries], len(doubling) + 1)
    channels = tensors["input_blocks.0.0.weight"].shape[1]
    return levels | {
        "channels": channels,
        "learned_variance": len(tensors["out.2.bias"]) != channels,
        "scale_shift": len(tensors["middle_block.0.emb_layers.1.bias"]) != widths[-1],
    }


def _usual_head_width(tensors: Tensors) -> int | None:
    """The published models' head width, 64, or None (the default of four heads) if 64 does not give equal heads."""
    widths = {len(tensor) for key, tensor in tensors.items() if key.endswith(".proj_out.bias")}
    return 64 if all(width >= 64 and width % (width // 64) == 0 for width in widths) else None


def adm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty ADM U-Net that fits the tensors."""
    shape = _config_fields(tensors)
    size = hints.get("image_size", 4 << len(shape["widths"]))
    return Model(ADM(ADMConfig(size, head_width=_usual_head_width(tensors), **shape)), assumed=ADM_GUESSES)


def iddpm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty U-Net of improved-diffusion, or of guided-diffusion without `resblock_updown`, that fits the tensors."""
    shape = _config_fields(tensors)
    size = hints.get("image_size", size_attending_at_16(shape["attention_levels"]))
    return Model(IDDPM(IDDPMConfig(size, **shape)), assumed=ADM_GUESSES)
