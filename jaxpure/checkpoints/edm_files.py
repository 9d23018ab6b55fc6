"""Reading EDM's pickles. Their objects carry the source code of their classes, which is never read or run."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.errors import InputError
from jaxpure.torch_files.values import Record

SIGMA_DATA = "sigma_data"
"""The key under which the denoiser's only setting is stored among the tensors of its U-Net."""
SUPPORTED = "The only supported EDM model is the unconditional DDPM++ (edm-*-uncond-vp.pkl)."

_PERSISTENT = "torch_utils.persistence._reconstruct_persistent_obj"
_LAYERS = ("SongUNet", "UNetBlock", "PositionalEmbedding", "Linear", "Conv2d", "GroupNorm")
_FIXED: dict[str, tuple[float, ...]] = {
    "num_heads": (0, 1),
    "skip_scale": (math.sqrt(0.5),),
    "eps": (1e-6,),
    "endpoint": (True,),
    "max_positions": (10000,),
}
"""The supported values of the layer attributes that change the outputs but no shape."""


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) or getattr(value, "shape", None) == () else math.nan


def unwrap_persistent(value: Any) -> Any:
    """Turn an EDM persistent object into a record of its class name and state. Other values stay as they are."""
    if is_persistent(value):
        return Record(str(value.arguments[0].get("class_name"))[:100], state=value.arguments[0].get("state"))
    return value


def is_persistent(value: Any) -> bool:
    """Whether the value is a persistent object, which is how EDM pickles a module with its source code."""
    is_call = isinstance(value, Record) and value.name == _PERSISTENT and len(value.arguments) == 1
    return is_call and isinstance(value.arguments[0], dict)


def denoiser_settings(path: Path, denoiser: Record) -> dict[str, np.ndarray]:
    """The entries that the outermost module adds to the state dict. An unsupported denoiser is refused."""
    if denoiser.name != "EDMPrecond":
        raise InputError(f"{path} holds a {denoiser.name}, not an EDMPrecond. {SUPPORTED}")
    if _number(denoiser.state.get("label_dim")) != 0:
        inner = denoiser.state["_modules"]
        network = unwrap_persistent(inner.get("model")) if isinstance(inner, dict) else None
        raise InputError(f"{path} holds a class-conditional {getattr(network, 'name', 'model')}. {SUPPORTED}")
    if not 0 < (sigma_data := _number(denoiser.state.get("sigma_data"))) < math.inf:
        raise InputError(f"{path} holds an EDMPrecond whose sigma_data is missing or is not a positive finite number.")
    return {f"model.{SIGMA_DATA}": np.array(sigma_data)}


def check_layer(path: Path, layer: Record) -> None:
    """Raise an `InputError` for a layer of the denoiser that jaxpure's port would compute differently."""
    if layer.name not in _LAYERS:
        raise InputError(f"{path} has an unsupported layer, {layer.name}. {SUPPORTED}")
    for key in _FIXED.keys() & layer.state.keys():
        if not np.isclose(value := _number(layer.state[key]), _FIXED[key], rtol=1e-6, atol=0).any():
            raise InputError(
                f"{path} has a {layer.name} layer with the unsupported value {key} = {value:g}. {SUPPORTED}"
            )
