"""How a timm or transformers classifier scales and crops images, as the fields of `data.cropping.Cropping`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

_CONVNEXT_SQUASHES_FROM = 384


def timm_cropping(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The cropping of a timm `pretrained_cfg`, with timm's defaults for what it lacks."""
    size = int(np.ravel(saved.get("input_size", 224))[-1])
    return {
        "size": size,
        "scaled": math.floor(size / (saved.get("crop_pct") or 0.875)),
        "interpolation": saved.get("interpolation", "bicubic"),
        "mode": saved.get("crop_mode") or "center",
    }


def _side(size: int | Mapping[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


def processor_cropping(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """The cropping of a transformers image processor with these settings, or None if it leaves the size alone."""
    if not (saved.get("do_resize", True) and saved.get("size")):
        return None
    kind, scaled = saved.get("image_processor_type", ""), _side(saved["size"])
    size = _side(saved["crop_size"]) if saved.get("do_center_crop") else scaled
    squashes = isinstance(saved["size"], int) or not saved["size"].get("shortest_edge")
    if kind.startswith("ConvNext") and scaled >= _CONVNEXT_SQUASHES_FROM:
        squashes = True
    elif kind.startswith(("ConvNext", "PoolFormer")) and saved.get("crop_pct"):
        scaled, squashes = int(scaled / saved["crop_pct"]), False
    elif kind.startswith("Levit") and not squashes:
        scaled = int(256 / 224 * scaled)
    elif kind.startswith("Perceiver") and saved.get("do_center_crop"):
        size, scaled, squashes = scaled, size, False
    return {
        "size": size,
        "scaled": scaled,
        "interpolation": Image.Resampling(saved.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        "mode": "squash" if squashes else "center",
        "rounds_down": True,
    }
