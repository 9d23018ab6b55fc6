"""The largest singular value of many linear maps at once, from products with them and their transposes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vectors = Float[np.ndarray, "*maps n"]


class Singular(NamedTuple):
    """`value` = ‖J direction‖ exactly, so it is a lower bound on the largest singular value at any stage."""

    value: Float[np.ndarray, "*maps"]
    direction: Vectors
    image: Vectors
    residual: Float[np.ndarray, "*maps"]
    """‖J Jᵀ u - θ u‖ / θ for the Ritz pair (θ, u): an eigenvalue of J Jᵀ lies within this fraction of θ."""


def _length(x: Vectors) -> np.ndarray:
    return np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), np.finfo(x.dtype).tiny)


def largest_singular(
    apply: Callable[[Vectors], Vectors], transpose: Callable[[Vectors], Vectors], start: Vectors, iterations: int
) -> Singular:
    """Lanczos iteration on J Jᵀ with full reorthogonalisation; each iteration applies Jᵀ and J once."""
    basis: list[Vectors] = []
    pulled, pushed = [], []
    candidate = start.astype(np.float64)
    for _ in range(iterations):
        before = _length(candidate)
        for u in basis * 2:  # A second pass restores what cancellation costs the first.
            candidate = candidate - u * np.vecdot(u, candidate)[..., None]
        # Once the Krylov space is exhausted only rounding is left, and a zero vector does no harm.
        basis.append(np.where(_length(candidate) > 1e-10 * before, candidate / _length(candidate), 0))
        pulled.append(transpose(basis[-1]).astype(np.float64))
        candidate = apply(pulled[-1]).astype(np.float64)
        pushed.append(candidate)

    us, zs, ws = (np.stack(vectors, -2) for vectors in (basis, pulled, pushed))
    values, weights = np.linalg.eigh(zs @ zs.swapaxes(-1, -2))
    u, z, w = ((weights[..., -1:] * vectors).sum(-2) for vectors in (us, zs, ws))
    theta = np.maximum(values[..., -1:], np.finfo(values.dtype).tiny)
    image = w / _length(z)
    return Singular(_length(image)[..., 0], z / _length(z), image, (_length(w - theta * u) / theta)[..., 0])
