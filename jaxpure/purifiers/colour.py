"""An image's colours as a cloud of points, compared and moved by entropic optimal transport."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Picture = Float[Array, "h w c"]
Points = Float[Array, "points c"]

_WEIGHT, _ITERATIONS = 0.01, 100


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
    def iterate(potentials: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        (p, h), geometry = potentials, Geometry(cost_matrix=costs, epsilon=_WEIGHT)
        p = geometry.update_potential(p, h, log_s, axis=1)
        return (p, geometry.update_potential(p, h, log_r, axis=0)), None

    # OTT folds the points' weights into the potentials.
    start = jnp.zeros(len(s), costs.dtype), jnp.full(len(r), _WEIGHT * log_r, costs.dtype)
    p, h = jax.lax.scan(iterate, start, length=_ITERATIONS)[0]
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
        return jnp.matmul(shares, other, precision=jax.lax.Precision.HIGHEST)

    # Subtracting the source's transport to itself cancels the washing-out that the entropy causes.
    shift = barycentres(pixels, own, cloud(reference, side)) - barycentres(pixels, own, own)
    return (source + shift.reshape(source.shape)).clip(0, 1)
