"""The largest singular value of many linear maps at once, from products with them and their transposes."""

import itertools
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Vectors = Float[np.ndarray, "*maps n"]
Product = Callable[[Vectors], Vectors]
PartialProduct = Callable[[Vectors, Bool[np.ndarray, " maps"]], Vectors]
"""A product that is given which maps are still running, and may return any finite vector for the others."""

_HEAD_START = 2
"""The weight of a warm start. On synthetic spectra, 2 saves up to a quarter of the iterations. 4 saves little more,
and misses the largest singular value far more often."""


class Singular(NamedTuple):
    """`value` = ‖J direction‖ exactly, so it is a lower bound on the largest singular value at any stage."""

    value: Float[np.ndarray, "*maps"]
    direction: Vectors
    image: Vectors
    residual: Float[np.ndarray, "*maps"]
    """‖J Jᵀ u - θ u‖ / θ for the Ritz pair (θ, u): an eigenvalue of J Jᵀ lies within this fraction of θ."""
    iterations: Int[np.ndarray, "*maps"]


class _Space(NamedTuple):
    """Orthonormal vectors u, with Jᵀ u and J Jᵀ u."""

    basis: list[Vectors]
    pulled: list[Vectors]
    pushed: list[Vectors]


def _length(x: Vectors) -> np.ndarray:
    return np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), np.finfo(x.dtype).tiny)


def _krylov(apply: Product, transpose: Product, start: Vectors) -> Iterator[_Space]:
    """Yield the Krylov space after each iteration, without end."""
    space = _Space([], [], [])
    candidate = start.astype(np.float64)
    while True:
        before = _length(candidate)
        for u in space.basis * 2:  # A second pass restores the orthogonality that cancellation loses.
            candidate = candidate - u * np.vecdot(u, candidate)[..., None]
        # Once the Krylov space is exhausted only rounding is left, and a zero vector does no harm.
        space.basis.append(np.where(_length(candidate) > 1e-10 * before, candidate / _length(candidate), 0))
        space.pulled.append(transpose(space.basis[-1]).astype(np.float64))
        candidate = apply(space.pulled[-1]).astype(np.float64)
        space.pushed.append(candidate)
        yield space


def _best_in(space: _Space, maps: Bool[np.ndarray, " maps"] | EllipsisType = ...) -> Singular:
    us, zs, ws = (np.stack([vector[maps] for vector in vectors], -2) for vectors in space)
    values, weights = np.linalg.eigh(zs @ zs.swapaxes(-1, -2))
    u, z, w = ((weights[..., -1:] * vectors).sum(-2) for vectors in (us, zs, ws))
    theta = np.maximum(values[..., -1:], np.finfo(values.dtype).tiny)
    image, residual = w / _length(z), (_length(w - theta * u) / theta)[..., 0]
    return Singular(_length(image)[..., 0], z / _length(z), image, residual, np.full(residual.shape, len(space.basis)))


def largest_singular(apply: Product, transpose: Product, start: Vectors, iterations: int) -> Singular:
    """Lanczos iteration on J Jᵀ with full reorthogonalisation; each iteration applies Jᵀ and J once."""
    *_, space = itertools.islice(_krylov(apply, transpose, start), iterations)
    return _best_in(space)


def largest_singular_within(
    apply: PartialProduct, transpose: PartialProduct, start: Float[np.ndarray, "maps n"], most: int, residual: float
) -> Singular:
    """As `largest_singular`, but each map stops once its residual is under `residual`, or after `most` iterations."""
    running = np.ones(len(start), bool)
    spaces = _krylov(lambda v: apply(v, running), lambda u: transpose(u, running), start)
    found = _best_in(next(spaces))
    for _ in range(most - 1):
        running[found.residual < residual] = False
        if not running.any():
            break
        for kept, better in zip(found, _best_in(next(spaces), running), strict=True):
            kept[running] = better
    return found


def warm_start(random: Vectors, guess: Vectors) -> Vectors:
    """A random unit vector, with `_HEAD_START` times a typical component added along `guess`.

    The guess gets so little weight because every singular vector has a residual of 0, and the random vector's component
    along the top one is only about 1/√n. If a guess of comparable length were another singular vector, the residual
    would be small before the top component had grown.
    """
    side = np.where(np.vecdot(random, guess) < 0, -1, 1)[..., None]
    return random + side * _HEAD_START / np.sqrt(random.shape[-1]) * guess / _length(guess)
