"""Reading checkpoints of diffusers' `UNet2DModel`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable, indices
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.ddpm import DDPM, DDPMConfig

_OLD_DIFFUSERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
# Settings of a diffusers U-Net that change its outputs but none of its shapes, and that we do not implement.
_DIFFUSERS_FIXED = {
    "act_fn": "silu",
    "center_input_sample": False,
    "mid_block_scale_factor": 1,
    "time_embedding_type": "positional",
    "attn_norm_num_groups": None,
}
DIFFUSERS_SETTINGS = {
    "image_size": "sample_size",
    "groups": "norm_num_groups",
    "epsilon": "norm_eps",
    "head_width": "attention_head_dim",
    "cosine_first": "flip_sin_to_cos",
    "frequency_shift": "freq_shift",
    "downsample_padding": "downsample_padding",
}
"""The name in diffusers of each `DDPMConfig` field that the shapes do not determine."""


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


def ddpm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty diffusers U-Net that fits the tensors. `hints["saved"]` holds its JSON settings, if any."""
    saved = hints.get("saved", {})
    for key, value in _DIFFUSERS_FIXED.items():
        if saved.get(key) not in (None, value):
            raise InputError(f"its configuration has {key} = {saved[key]!r}, and only {value!r} is supported.")
    known = {ours: saved[theirs] for ours, theirs in DIFFUSERS_SETTINGS.items() if theirs in saved}
    if isinstance(known.get("image_size"), list):
        known["image_size"] = known["image_size"][0]
    if "image_size" in hints:
        known["image_size"] = hints["image_size"]
    levels = indices(tensors, r"down_blocks\.(\d+)\.")
    config = DDPMConfig(
        channels=tensors["conv_in.weight"].shape[1],
        widths=tuple(len(tensors[f"down_blocks.{level}.resnets.0.conv1.bias"]) for level in levels),
        blocks=len(indices(tensors, r"down_blocks\.0\.resnets\.(\d+)\.")),
        attention_levels=tuple(indices(tensors, r"down_blocks\.(\d+)\.attentions\.")),
        **known,
    )
    return Model(DDPM(config), assumed=("schedule",) if saved else (*DIFFUSERS_SETTINGS, "schedule"))
