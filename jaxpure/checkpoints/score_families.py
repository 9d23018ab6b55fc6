"""Reading a score network's architecture from its tensors, and each family's key table."""

import re
from collections.abc import Mapping
from typing import Any

from jaxpure.checkpoints.keys import KeyTable
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM, ADMConfig
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig

_OLD_DIFFUSERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
# Settings of a diffusers U-Net that change its outputs but none of its shapes, and that we do not implement.
_DIFFUSERS_FIXED = {
    "act_fn": "silu",
    "center_input_sample": False,
    "mid_block_scale_factor": 1,
    "time_embedding_type": "positional",
    "attn_norm_num_groups": None,
}


def indices(tensors: Tensors, pattern: str) -> list[int]:
    """The distinct numbers that the pattern's group matches at the start of a key, in order."""
    return sorted({int(match[1]) for key in tensors if (match := re.match(pattern, key))})


def ncsnpp_table(config: NCSNppConfig) -> KeyTable:
    """score_sde's names."""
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


def _levels(widths: list[int], attends: list[bool], level_count: int) -> dict[str, Any]:
    """The shape of an encoder whose levels each hold equally many blocks, with one block between levels."""
    period = (len(widths) + 1) // level_count
    return {
        "widths": tuple(widths[::period]),
        "blocks": period - 1,
        "attention_levels": tuple(level for level, flag in enumerate(attends[::period]) if flag),
    }


def ncsnpp(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty NCSN++ or DDPM++ that fits the tensors."""
    fourier = "all_modules.0.W" in tensors
    blocks = indices(tensors, r"all_modules\.(\d+)\.(?:Conv_[01]|Dense_0)\.")
    attention = indices(tensors, r"all_modules\.(\d+)\.NIN_")
    shapes = [tensors[f"all_modules.{index}.Conv_0.weight"].shape for index in blocks]
    # The encoder and the two middle blocks end at the first block that reads a skip, being wider going in
    # than its predecessor coming out. The decoder has one more block per level than the encoder.
    encoder = next(index for index, (cout, cin, _, _) in enumerate(shapes) if cin > shapes[max(index - 1, 0)][0]) - 2
    level_count = len(blocks) - 2 * encoder - 2
    levels = _levels(
        [shape[0] for shape in shapes[:encoder]], [i + 1 in attention for i in blocks[:encoder]], level_count
    )
    pyramid = any(".Conv2d_0." in key for key in tensors)
    # Every published configuration attends at 16x16 and filters exactly when it has the pyramid.
    size = 16 << levels["attention_levels"][0] if levels["attention_levels"] else 32
    config = NCSNppConfig(
        image_size=hints.get("image_size", size),
        channels=tensors[f"all_modules.{2 + fourier}.weight"].shape[1],
        fir=hints.get("fir", pyramid),
        pyramid=pyramid,
        fourier=fourier,
        **levels,
    )
    return Model(NCSNpp(config), assumed=("image_size", "fir"))


def ddpm_table(config: DDPMConfig) -> KeyTable:
    """The names of current diffusers."""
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
    """Attention layers under the names that diffusers has used since 0.17."""
    old = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_DIFFUSERS)})(?=\.)")
    return {old.sub(lambda match: match[1] + _OLD_DIFFUSERS[match[2]], key): t for key, t in tensors.items()}


def ddpm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty diffusers U-Net that fits the tensors. `hints["saved"]` holds its JSON settings, if any."""
    saved = hints.get("saved", {})
    for key, value in _DIFFUSERS_FIXED.items():
        if saved.get(key) not in (None, value):
            raise InputError(f"its configuration has {key} = {saved[key]!r}, and only {value!r} is supported.")
    named = {
        "image_size": "sample_size",
        "groups": "norm_num_groups",
        "epsilon": "norm_eps",
        "head_width": "attention_head_dim",
        "cosine_first": "flip_sin_to_cos",
        "frequency_shift": "freq_shift",
        "downsample_padding": "downsample_padding",
    }
    known = {ours: saved[theirs] for ours, theirs in named.items() if theirs in saved}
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
    return Model(DDPM(config), assumed=() if saved else tuple(named))


def adm_table(config: ADMConfig) -> KeyTable:
    """guided-diffusion's names."""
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
        conv1d_attention=True,
    )


def adm(tensors: Tensors, hints: Mapping[str, Any]) -> Model:
    """An empty ADM U-Net that fits the tensors."""
    entries = indices(tensors, r"input_blocks\.(\d+)\.")[1:]
    attention = indices(tensors, r"input_blocks\.(\d+)\.1\.")
    upsampling = indices(tensors, r"output_blocks\.(\d+)\.[12]\.in_layers\.")
    widths = [len(tensors[f"input_blocks.{entry}.0.in_layers.2.bias"]) for entry in entries]
    config = ADMConfig(
        image_size=hints.get("image_size", 8 << len(upsampling)),
        channels=tensors["input_blocks.0.0.weight"].shape[1],
        head_width=hints.get("head_width", 64),
        **_levels(widths, [entry in attention for entry in entries], len(upsampling) + 1),
    )
    return Model(ADM(config), assumed=("image_size", "head_width"))
