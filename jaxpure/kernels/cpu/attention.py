"""Attention's passes on the CPU, for float32."""

import numpy as np
from jaxtyping import Array

from jaxpure.kernels.cpu.library import call
from jaxpure.kernels.platforms import Passes

_FORWARD, _TANGENT, _BACKWARD = np.arange(3, dtype=np.int32)


def _attend(which: np.int32, qkv: Array, change: Array | None) -> Array:
    shape = qkv.shape if which == _BACKWARD else (*qkv.shape[:3], qkv.shape[4])
    return call("jaxpure_attention", [shape], qkv, change, which=which)[0]


PASSES = Passes(
    lambda qkv, _: _attend(_FORWARD, qkv, None),
    lambda images, _: _attend(_TANGENT, *images),
    lambda images, _: _attend(_BACKWARD, *images),
)
