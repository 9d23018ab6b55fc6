"""Adaptive denoising purification (Yoon, Hwang and Lee 2021)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.diffusion.noise import Stream, normal
from jaxpure.protocols import Images, Keys, static
from jaxpure.purifiers.cost import Use, parameters

_PROBE, _LEAST_STEP, _SHARE = 1e-3, 1e-3, 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ADP:
    """Add noise, then follow `network(2 x - 1)`, a score times its noise level, by steps from its curvature."""

    network: Callable[[Images], Images]
    sigma: float
    steps: int = static()

    random = True

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        def step(carry: tuple[Images, Array], _: None) -> tuple[tuple[Images, Array], None]:
            x, going = carry
            d = self.network(2 * x - 1)
            square = jnp.square(d).sum((1, 2, 3))
            # 1 - ρ, from the difference itself: ρ is so near 1 that float32 would lose the rest.
            fall = (d * (d - self.network(2 * (x + _PROBE * d) - 1))).sum((1, 2, 3)) / jnp.where(square > 0, square, 1)
            size = _SHARE * _PROBE / jnp.maximum(fall, _SHARE * _PROBE / 0.1)
            going &= (square > 0) & (fall >= 0) & (size > _LEAST_STEP)
            return (
                jnp.where(going[:, None, None, None], (x + size[:, None, None, None] * d).clip(0, 1), x),
                going,
            ), None

        start = (x + self.sigma * normal(keys, Stream.FORWARD, 0, x)).clip(0, 1), jnp.ones(len(x), bool)
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, length=self.steps)[0][0]

    @property
    def uses(self) -> list[Use]:
        """Images that have stopped are still computed."""
        return [Use(2 * self.steps, parameters(self.network))]
