"""Self-attention as vision transformers have it: q, k and v from one linear layer, any scale, and a bias."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import exact
from jaxpure.kernels.cpu import attention as cpu
from jaxpure.kernels.platforms import with_kernels
from jaxpure.protocols import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """The logits are q kᵀ · scale + bias. The biases are assigned cyclically to the heads of the whole batch."""

    bias: Float[Array, "biases positions positions"] | None
    scale: float = static()


def _plain(
    qkv: Float[Array, "batch positions 3 heads width"], scoring: Scoring
) -> Float[Array, "batch positions heads width"]:
    q, k, v = jnp.unstack(qkv, axis=2)
    logits, visible = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=exact(q)) * scoring.scale, None
    if scoring.bias is not None:
        bias = jnp.tile(scoring.bias, (logits.size // scoring.bias.size, 1, 1)).reshape(logits.shape)
        logits, visible = logits + bias, bias != -jnp.inf
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits, where=visible), v, precision=exact(v))


def _heads(qkv: Any, _: Scoring) -> Any:
    return qkv.update(shape=(*qkv.shape[:2], *qkv.shape[3:]))


attend_tokens = with_kernels("token_attention", _plain, {"cpu": cpu.TOKEN_PASSES}, _heads)
"""softmax(logits) v. A query whose bias is -∞ at every key gives zeros."""
