"""Reading checkpoints of diffusers' `UNet2DModel`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.diffusers_config import CLASS_CONDITIONAL, UNTOLD_BY_SHAPES, require_agreement
from jaxpure.checkpoints.keys import KeyTable, indices
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.pipelines import LATENT_CHANNELS, latent_model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.ddpm import DDPM, DDPMConfig

DIFFUSERS_MARKER = "down_blocks."
_OLD_DIFFUSERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_GUESSED_WITHOUT_CONFIG = ("groups", "epsilon", "heads", "cosine_first", "frequency_shift", "downsample_padding")
_UNSUPPORTED = {
    "class_embedding.": CLASS_CONDITIONAL,
    ".attn2.": "it attends to a text or another condition, and only unconditional models are supported.",
    "samplers.0.norm1.": "it resamples with residual blocks, and only resampling with convolutions is supported.",
}


def ddpm_table(config: DDPMConfig) -> KeyTable:
    """The key table for current versions of diffusers."""
    return KeyTable(
        outer={"time.dense1": "time_embedding.linear_1", "time.dense2": "time_embedding.linear_2"},
        inner={
            "ResBlock.time": "time_emb_proj",
            "ResBlock.shortcut": "conv_shortcut",
            "Attention.norm": "group_norm",
            "Attention.qkv": "to_q to_k to_v",
            "Attention.out": "to_out.0",
        },
    )


def modern_diffusers_names(tensors: Tensors) -> Tensors:
    """The tensors, with attention layers under the names that diffusers has used since 0.17."""
    old = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_DIFFUSERS)})(?=\.)")
    return {old.sub(lambda match: match[1] + _OLD_DIFFUSERS[match[2]], key): t for key, t in tensors.items()}


def _told_by_shapes(tensors: Tensors) -> dict[str, Any]:
    for sign, reason in _UNSUPPORTED.items():
        if any(sign in key for key in tensors):
            raise InputError(reason)
    channels = tensors["conv_in.weight"].shape[1]
    if channels == LATENT_CHANNELS:
        raise latent_model("it", f"its U-Net has {channels} input channels")
    levels = indices(tensors, r"down_blocks\.(\d+)\.")
    widths = tuple(len(tensors[f"down_blocks.{level}.resnets.0.conv1.bias"]) for level in levels)
    return {
        "channels": channels,
        "widths": widths,
        "blocks": len(indices(tensors, r"down_blocks\.0\.resnets\.(\d+)\.")),
        "attention_levels": tuple(indices(tensors, r"down_blocks\.(\d+)\.attentions\.")),
        "scale_shift": len(tensors["down_blocks.0.resnets.0.time_emb_proj.bias"]) != widths[0],
        "middle_attention": any(key.startswith("mid_block.attentions.") for key in tensors),
    }


def ddpm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty diffusers U-Net that fits the tensors. `hints["saved"]` holds its configuration, if it has one.

    Without a configuration, a network with the blocks of Ho et al. gets the settings of that paper, and any other
    network gets the defaults of diffusers.
    """
    saved, fields = hints.get("saved", {}), _told_by_shapes(tensors)
    if saved or fields["scale_shift"] or not fields["middle_attention"]:
        fields |= {ours: saved.get(theirs, default) for ours, (theirs, default) in UNTOLD_BY_SHAPES.items()}
    if not saved and fields["scale_shift"] and "mid_block.attentions.0.group_norm.bias" in tensors:
        fields["middle_groups"] = fields["groups"]
    size = saved.get("sample_size", DDPMConfig.image_size)
    config = DDPMConfig(hints.get("image_size", size[0] if isinstance(size, list) else size), **fields)
    require_agreement(saved, config)
    assumed = ("image_size",) * ("sample_size" not in saved) + (() if saved else _GUESSED_WITHOUT_CONFIG)
    return Model(DDPM(config), assumed=(*assumed, "schedule", "prediction"))
