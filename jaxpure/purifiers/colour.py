"""An image's colours as a cloud of RGB points, compared and moved by entropic optimal transport."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Picture = Float[Array, "h w 3"]
Points = Float[Array, "points 3"]

_WEIGHT, _ITERATIONS = 0.01, 100


def cloud(picture: Picture, side: int) -> Points:
    """The pixels of an even grid of at most side x side."""
    rows, columns = (((np.arange(min(n, side)) + 0.5) * n / min(n, side)).astype(int) for n in picture.shape[:2])
    return picture[rows][:, columns].reshape(-1, 3)


def _costs(s: Points, r: Points) -> Float[Array, "s r"]:
    return sum(0.5 * jnp.square(s[:, None, channel] - r[:, channel]) for channel in range(3))  # type: ignore[return-value]


def _potentials(s: Points, r: Points) -> tuple[Array, Array]:
    """(p, h) after a fixed number of Sinkhorn iterations, which are differentiated as they ran."""
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    solver = Sinkhorn(threshold=-1, min_iterations=_ITERATIONS, max_iterations=_ITERATIONS, implicit_diff=None)
    # OTT updates its second potential first, and folds the points' weights into both.
    result = solver(LinearProblem(Geometry(cost_matrix=_costs(r, s), epsilon=_WEIGHT)))
    return result.g + _WEIGHT * np.log(len(s)).item(), result.f + _WEIGHT * np.log(len(r)).item()


def transport_cost(s: Points, r: Points) -> Float[Array, ""]:
    """W(s, r). The Sinkhorn divergence is W(s, r) - W(s, s) / 2 - W(r, r) / 2."""
    p, h = _potentials(s, r)
    return p.mean() + h.mean()


def transfer(source: Picture, reference: Picture, side: int) -> Picture:
    """The layout of `source` in the colours of `reference`. Transport is solved between clouds of side x side."""
    pixels, own = source.reshape(-1, 3), cloud(source, side)

    @jax.checkpoint
    def barycentres(pixels: Points, own: Points, other: Points) -> Points:
        shares = jax.nn.softmax((_potentials(own, other)[1] - _costs(pixels, other)) / _WEIGHT)
        return jnp.matmul(shares, other, precision=jax.lax.Precision.HIGHEST)

    # Taking off the transport to itself cancels the washing-out that the entropy causes.
    shift = barycentres(pixels, own, cloud(reference, side)) - barycentres(pixels, own, own)
    return (source + shift.reshape(source.shape)).clip(0, 1)
