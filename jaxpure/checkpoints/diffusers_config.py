"""The `config.json` of a diffusers `UNet2DModel`, read as diffusers reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.pipelines import LATENT_CHANNELS, latent_model, pipeline_folders, refuse_latent
from jaxpure.errors import InputError
from jaxpure.models.ddpm import DDPMConfig
from jaxpure.storage import files

UNTOLD_BY_SHAPES: dict[str, tuple[str, Any]] = {
    "groups": ("norm_num_groups", 32),
    "epsilon": ("norm_eps", 1e-5),
    "head_width": ("attention_head_dim", 8),
    "cosine_first": ("flip_sin_to_cos", True),
    "frequency_shift": ("freq_shift", 0),
    "downsample_padding": ("downsample_padding", 1),
    "middle_groups": ("attn_norm_num_groups", None),
}
"""The name and the default in diffusers of each `DDPMConfig` field that changes the output but no tensor's shape."""
_FIXED: dict[str, tuple[Any, ...]] = {
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "time_embedding_type": ("positional",),
    "downsample_padding": (0, 1),
    "resnet_time_scale_shift": ("default", "scale_shift"),
    "quantization_config": (None,),
}
"""The values that jaxpure's port implements, for each setting that has further values in diffusers."""
_BLOCK_TYPES = {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
}
_SIGNS = {"_class_name", "sample_size", "block_out_channels", *(name for name, _ in UNTOLD_BY_SHAPES.values())}
CLASS_CONDITIONAL = "it is class-conditional, and only unconditional models are supported."


def diffusers_arguments(config: DDPMConfig) -> dict[str, Any]:
    """The arguments with which `UNet2DModel` builds the same network."""
    kinds = ["Attn" * (level in config.attention_levels) for level in range(len(config.widths))]
    return {
        "in_channels": config.channels,
        "out_channels": config.channels,
        "block_out_channels": list(config.widths),
        "layers_per_block": config.blocks,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "resnet_time_scale_shift": "scale_shift" if config.scale_shift else "default",
        "add_attention": config.middle_attention,
        **{theirs: getattr(config, ours) for ours, (theirs, _) in UNTOLD_BY_SHAPES.items()},
    }


def require_agreement(saved: Mapping[str, Any], config: DDPMConfig) -> None:
    """Raise an `InputError` if the saved configuration disagrees with the network that fits the weights."""
    fitting = diffusers_arguments(config) | {"time_embedding_dim": 4 * config.widths[0]}
    for key, value in fitting.items():
        if saved.get(key) not in (None, value):
            raise InputError(
                f"its config.json has {key} = {saved[key]!r}, but the network that jaxpure builds from these weights "
                f"needs {value!r}."
            )


def _is_number(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value >= 0


def _unsupported(saved: Mapping[str, Any]) -> str | None:
    """The reason why jaxpure's port cannot compute the network that the configuration describes, or None."""
    kind = saved.get("_class_name", "UNet2DModel")
    if kind != "UNet2DModel":
        condition = ", which is conditioned on a text or another input" * (kind == "UNet2DConditionModel")
        return f"its class is {kind}{condition}. The only supported diffusers class is UNet2DModel."
    if saved.get("class_embed_type") is not None or saved.get("num_class_embeds") is not None:
        return CLASS_CONDITIONAL
    for key, accepted in _FIXED.items():
        if saved.get(key, accepted[0]) not in accepted:
            return f"it has {key} = {saved[key]!r}, and only {' or '.join(map(repr, accepted))} is supported."
    for key, accepted in _BLOCK_TYPES.items():
        blocks = saved.get(key, [])
        if not isinstance(blocks, list) or any(block not in accepted for block in blocks):
            return f"it has {key} = {blocks!r}, and only {' and '.join(accepted)} are supported."
    numbers = {"norm_num_groups": int, "norm_eps": int | float, "freq_shift": int | float}
    numbers |= {key: int for key in ("attention_head_dim", "attn_norm_num_groups") if saved.get(key) is not None}
    for key, number in numbers.items():
        if key in saved and not _is_number(saved[key], number):
            return f"it has {key} = {saved[key]!r}, but this setting must be a single non-negative number."
    return None


def read_unet_config(weights: Path) -> dict[str, Any]:
    """The configuration beside a U-Net's weights, or {} if there is none. An unsupported model is refused."""
    for folder in pipeline_folders(weights):
        refuse_latent(weights, folder)
    path = weights.parent / "config.json"
    saved = files.read_json(path) if path.is_file() else {}
    if not saved.keys() & _SIGNS:  # The file was not written by diffusers.
        return {}
    saved = {key: value for key, value in saved.items() if key not in (saved.get("_use_default_values") or ())}
    if saved.get("in_channels") == LATENT_CHANNELS:
        raise latent_model(weights, f"its U-Net has {LATENT_CHANNELS} input channels")
    if reason := _unsupported(saved):
        raise InputError(f"{weights.name} cannot be loaded, according to its configuration {path}: {reason}")
    return saved
