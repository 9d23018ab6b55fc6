"""The U-Net of Ho et al. 2020 with the layer names that DDIM and SDEdit use, as in `celeba_hq.ckpt`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable, indices, size_attending_at_16
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.models.ddpm import DDPM, DDPMConfig

_SINGLE_BLOCKS = {
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.attentions.0": "mid.attn_1",
    "mid_block.resnets.1": "mid.block_2",
    "conv_norm_out": "norm_out",
}
_PARTS = {"resnets": "block", "attentions": "attn", "downsamplers.0": "downsample", "upsamplers.0": "upsample"}
_IN_A_LEVEL = re.compile(rf"(down|up)_blocks\.(\d+)\.({'|'.join(_PARTS)})(.*)")


def _block_name(in_diffusers: str, levels: int) -> str:
    """DDIM numbers its decoder's levels from the finest, and diffusers from the coarsest."""
    if not (match := _IN_A_LEVEL.fullmatch(in_diffusers)):
        return _SINGLE_BLOCKS.get(in_diffusers, in_diffusers)
    side, stage, part, rest = match.groups()
    return f"{side}.{stage if side == 'down' else levels - 1 - int(stage)}.{_PARTS[part]}{rest}"


def ddim_table(config: DDPMConfig) -> KeyTable:
    """The key table for DDIM and SDEdit."""
    return KeyTable(
        outer={"time.dense1": "temb.dense.0", "time.dense2": "temb.dense.1"},
        inner={
            "ResBlock.time": "temb_proj",
            "ResBlock.shortcut": "nin_shortcut",
            "Attention.qkv": "q k v",
            "Attention.out": "proj_out",
        },
        blocks={name: _block_name(name, len(config.widths)) for name in DDPM(config).names},
        attention_unit_axes=2,
    )


def ddim(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty U-Net that fits the tensors. The layout fixes the norms, the time features and the single head."""
    attention_levels = tuple(indices(tensors, r"down\.(\d+)\.attn\."))
    config = DDPMConfig(
        image_size=hints.get("image_size", size_attending_at_16(attention_levels)),
        channels=tensors["conv_in.weight"].shape[1],
        widths=tuple(len(tensors[f"down.{level}.block.0.conv1.bias"]) for level in indices(tensors, r"down\.(\d+)\.")),
        blocks=len(indices(tensors, r"down\.0\.block\.(\d+)\.")),
        attention_levels=attention_levels,
    )
    return Model(DDPM(config), assumed=("image_size", "schedule", "prediction"))
