"""An image's colours as a cloud of points, compared and moved by entropic optimal transport."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Picture = Float[Array, "h w c"]
Points = Float[Array, "points c"]

_WEIGHT, _ITERATIONS = 0.01, 100
_RESCALINGS = 3
"""The iterations that rescale one transport plan, and so share its exponentials. It must divide `_ITERATIONS - 1`.

An iteration multiplies an entry by at most the product of the two numbers of points. After three iterations on 64 x 64
pixels, an entry that had underflowed in float32 is therefore still negligible.
"""

_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def cloud(picture: Picture, side: int) -> Points:
    """The colours of the pixels on an evenly spaced grid of at most `side` x `side` pixels."""
    rows, columns = (((np.arange(min(n, side)) + 0.5) * n / min(n, side)).astype(int) for n in picture.shape[:2])
    return picture[rows][:, columns].reshape(-1, picture.shape[2])


def _costs(s: Points, r: Points) -> Float[Array, "s r"]:
    return sum(0.5 * jnp.square(s[:, None, channel] - r[:, channel]) for channel in range(s.shape[1]))  # type: ignore[return-value]


def _potentials(s: Points, r: Points) -> tuple[Array, Array]:
    """The dual potentials (p, h) after a fixed number of Sinkhorn iterations, which autodiff unrolls."""
    from ott.geometry.geometry import Geometry

    costs, log_s, log_r = _costs(s, r), jnp.asarray(-math.log(len(s))), jnp.asarray(-math.log(len(r)))

    # OTT's own loop cannot be differentiated inside `jax.checkpoint`: it adds cotangents of its integer settings.
    @jax.checkpoint
    def rescale(potentials: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        (p, h), columns = potentials, jnp.ones(len(r), costs.dtype)
        plan = jnp.exp(p[:, None] / _WEIGHT + h / _WEIGHT - costs / _WEIGHT)
        for _iteration in range(_RESCALINGS):
            rows = 1 / (len(s) * _product(plan, columns))
            columns = 1 / (len(r) * _product(rows, plan))
        return (p + _WEIGHT * jnp.log(rows), h + _WEIGHT * jnp.log(columns)), None

    # The first iteration is in the log domain, which gives mass to every row and column of the plan. OTT folds the
    # points' weights into the potentials.
    geometry, h = Geometry(cost_matrix=costs, epsilon=_WEIGHT), jnp.full(len(r), _WEIGHT * log_r, costs.dtype)
    p = geometry.update_potential(jnp.zeros(len(s), costs.dtype), h, log_s, axis=1)
    h = geometry.update_potential(p, h, log_r, axis=0)
    p, h = jax.lax.scan(rescale, (p, h), length=(_ITERATIONS - 1) // _RESCALINGS)[0]
    return p - _WEIGHT * log_s, h - _WEIGHT * log_r


def transport_cost(s: Points, r: Points) -> Float[Array, ""]:
    """The entropic transport cost W(s, r). The Sinkhorn divergence is W(s, r) - W(s, s) / 2 - W(r, r) / 2."""
    p, h = _potentials(s, r)
    return p.mean() + h.mean()


def transfer(source: Picture, reference: Picture, side: int) -> Picture:
    """Recolour `source` with the colours of `reference`. Transport is solved between grids of `side` x `side`."""
    pixels, own = source.reshape(-1, source.shape[2]), cloud(source, side)

    @jax.checkpoint
    def barycentres(pixels: Points, own: Points, other: Points) -> Points:
        shares = jax.nn.softmax((_potentials(own, other)[1] - _costs(pixels, other)) / _WEIGHT)
        return _product(shares, other)

    # Subtracting the source's transport to itself cancels the washing-out that the entropy causes.
    shift = barycentres(pixels, own, cloud(reference, side)) - barycentres(pixels, own, own)
    return (source + shift.reshape(source.shape)).clip(0, 1)
