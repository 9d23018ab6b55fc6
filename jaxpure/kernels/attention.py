"""Self-attention over all positions of an image."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import exact
from jaxpure.kernels.twin import with_twin

Heads = Float[Array, "batch positions heads width"]


def attend(q: Heads, k: Heads, v: Heads) -> Heads:
    """softmax(q kᵀ / √width) v, with the softmax in at least float32."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=exact(q), preferred_element_type=wide)
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision=exact(v))


def _cudnn(q: Heads, k: Heads, v: Heads) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


attend_cudnn = with_twin(_cudnn, attend)
"""cuDNN's fused attention, for half precision on NVIDIA GPUs. It has no forward-mode derivative of its own."""
