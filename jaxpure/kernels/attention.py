"""Self-attention over all positions of an image."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.devices.architectures import is_nvidia_before, local_architecture
from jaxpure.kernels.convolution import exact
from jaxpure.kernels.cpu import attention as cpu
from jaxpure.kernels.platforms import with_kernels, with_plain_derivatives

Heads = Float[Array, "batch positions heads width"]
QKV = Float[Array, "batch positions heads 3 width"]


def attend(qkv: QKV) -> Heads:
    """softmax(q kᵀ / √width) v, with the softmax in at least float32."""
    q, k, v = jnp.unstack(qkv, axis=3)
    wide = jnp.promote_types(q.dtype, jnp.float32)
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=exact(q), preferred_element_type=wide)
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision=exact(v))


def takes_cudnn(head_width: int) -> bool:
    """Whether cuDNN has attention for such heads on this device: up to 128 wide from Ampere on, and 256 from Hopper."""
    architecture = local_architecture()
    widest = 0 if is_nvidia_before(8, architecture) else 128 if is_nvidia_before(9, architecture) else 256
    return head_width <= widest and head_width % 8 == 0


def _cudnn(qkv: QKV) -> Heads:
    return jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=3), implementation="cudnn")


attend_cudnn = with_plain_derivatives(_cudnn, attend)
"""cuDNN's fused attention, for half precision on NVIDIA GPUs. It has no forward-mode derivative of its own."""


def _heads(qkv: Any, _: None) -> Any:
    return qkv.update(shape=(*qkv.shape[:3], qkv.shape[4]))


_with_kernels = with_kernels("attention", lambda qkv, _: attend(qkv), {"cpu": cpu.PASSES}, _heads)


def attend_fused(qkv: QKV) -> Heads:
    """Equal to `attend`. In float32 on a CPU, values and first derivatives use the compiled kernel."""
    return _with_kernels(qkv, None)
