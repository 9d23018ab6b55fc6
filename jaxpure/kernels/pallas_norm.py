"""GroupNorm and SiLU in one pass over memory, as a Mosaic GPU kernel for Hopper.

A block holds all pixels of a slab of whole groups in shared memory, so the image is read once and written once.
The benchmark times it as a candidate. It is not a default until it has proved faster on a real GPU.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxpure.kernels.normalization import Features, Normalized, PerChannel, group_norm
from jaxpure.kernels.platforms import with_plain_derivatives

_ROWS = 64  # A warpgroup holds tiles of this many rows.
_SHARED_BYTES = 200 * 1024  # Of Hopper's 227 KiB; the rest is for the small operands.


def _normalize(
    x: Any, averaging: Any, scale: Any, bias: Any, moments: Any, *, epsilon: float, silu: bool, interpret: bool
) -> None:
    """Normalise the block x in place; all arguments are in shared memory."""
    pixels, slab = x.shape

    def spread(channels: Array) -> Array:
        return jax.lax.broadcast_in_dim(channels, (_ROWS, slab), (1,))

    def tile(index: Array) -> Array:
        return x[pl.ds(index * _ROWS, _ROWS)].astype(jnp.float32)

    def gather(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        values = tile(index)
        return sums[0] + values, sums[1] + values * values

    zeros = jnp.zeros((_ROWS, slab), jnp.float32)
    zeros = zeros if interpret else plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
    # Averaging over a group leaves one value per row; shared memory turns the rows back into columns.
    for order, sums in enumerate(jax.lax.fori_loop(0, pixels // _ROWS, gather, (zeros, zeros))):
        moments[order] = (spread(sums.sum(0)) * averaging[...]).sum(1)
    mean, square = (spread(moments[order, :slab]) for order in range(2))
    gain = spread(scale[...]) * jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + epsilon)
    shift = spread(bias[...]) - mean * gain

    def write(index: Array, _: None) -> None:
        values = tile(index) * gain + shift
        x[pl.ds(index * _ROWS, _ROWS)] = (values / (1 + jnp.exp(-values)) if silu else values).astype(x.dtype)

    jax.lax.fori_loop(0, pixels // _ROWS, write, None)


def pallas_group_norm(
    features: Features,
    scale: PerChannel,
    bias: PerChannel,
    *,
    groups: int,
    epsilon: float,
    silu: bool,
    interpret: Any = None,
) -> Normalized:
    """Equal to `group_norm`, which is used instead for derivatives and for shapes that fit no block.

    `interpret` accepts Pallas's parameters for simulating the GPU on a CPU.
    """

    def plain(x: Array, scale: Array, bias: Array) -> Array:
        return group_norm(Features.of(x), scale, bias, groups=groups, epsilon=epsilon, silu=silu).values

    x = features.values
    pixels, width = x.shape[1] * x.shape[2], x.shape[3]
    members = width // groups
    slab = math.lcm(members, 32) if 32 % members == 0 else math.lcm(members, 16)
    fits = slab <= _ROWS and pixels * slab * x.dtype.itemsize <= _SHARED_BYTES
    if not fits or width % slab or pixels % _ROWS or len(scale) > 1:
        return Normalized(plain(x, scale, bias))
    averaging = (np.arange(_ROWS)[:, None] // members == np.arange(slab) // members) / np.float32(members * pixels)

    def kernel(rows: Any, averaging: Any, scale: Any, bias: Any, out: Any, *scratch: Any) -> None:
        block, weights, gains, shifts, moments, arrived = scratch
        image = pl.ds(jax.lax.axis_index("image") * pixels, pixels)
        channels = pl.ds(jax.lax.axis_index("slab") * slab, slab)
        sources = rows.at[image, channels], averaging, scale.at[channels], bias.at[channels]
        for source, operand in zip(sources, (block, weights, gains, shifts), strict=True):
            plgpu.copy_gmem_to_smem(source, operand, arrived)
        plgpu.barrier_wait(arrived)
        _normalize(block, weights, gains, shifts, moments, epsilon=epsilon, silu=silu, interpret=interpret is not None)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(block, out.at[image, channels])
        plgpu.wait_smem_to_gmem(0)

    @jax.custom_batching.custom_vmap
    def fast(x: Array, scale: Array, bias: Array) -> Array:
        rows = x.reshape(-1, width)
        small = [plgpu.SMEM(shape, jnp.float32) for shape in (averaging.shape, (slab,), (slab,), (2, _ROWS))]
        return plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct(rows.shape, x.dtype),
            scratch_types=[plgpu.SMEM((pixels, slab), x.dtype), *small, plgpu.Barrier(num_arrivals=4)],
            grid=(len(x), width // slab),
            grid_names=("image", "slab"),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=interpret,
        )(rows, jnp.asarray(averaging), scale[0], bias[0]).reshape(x.shape)

    @fast.def_vmap
    def _(lanes: int, batched: list[bool], x: Array, scale: Array, bias: Array) -> tuple[Array, bool]:
        """Mosaic GPU has no rule for `vmap`, so lanes become more images."""
        if any(batched[1:]):
            return jax.vmap(plain, [0 if flag else None for flag in batched])(x, scale, bias), True
        return fast(x.reshape(-1, *x.shape[2:]), scale, bias).reshape(x.shape), True

    return Normalized(with_plain_derivatives(fast, plain)(x, scale, bias))
