"""Attention's passes on the CPU, for float32."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxpure.kernels.cpu.library import BACKWARD, call, passes_of


def _attend(heads_first: bool, which: np.int32, qkv: Array, change: Array | None, scoring: Any) -> Array:
    """`scoring` is a `Scoring` of ../token_attention.py, or None for a scale of 1 / √width and no bias."""
    images, positions, *_, width = qkv.shape
    shape = qkv.shape if which == BACKWARD else (images, positions, qkv.shape[2 if heads_first else 3], width)
    bias, scale = (None, width**-0.5) if scoring is None else (scoring.bias, scoring.scale)
    options = {"which": which, "heads_first": heads_first, "scale": np.float32(scale)}
    return call("jaxpure_attention", [shape], qkv, change, bias, **options)[0]


PASSES = passes_of(functools.partial(_attend, True))
"""For q, k and v that lie together within each head."""
TOKEN_PASSES = passes_of(functools.partial(_attend, False))
"""For heads that lie together within each of q, k and v."""
