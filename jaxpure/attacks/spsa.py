"""A purifier's pull-back, estimated from random differences (Spall 1992; Uesato et al. 2018)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import Images, Keys, Purify, static
from jaxpure.threats.base import ThreatModel

PROBES = 128
"""The number of probes in one iteration, which its EOT samples share."""
_FEWEST_PROBES = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomDifferences:
    """Estimates Jᵀc, for the purifier's Jacobian J and the classifier's true gradient c, from `probes` purifications.

    Each probe adds random signs u to the image, at the length of the budget, and keeps the purifier's noise. The
    estimate is the covariance of u with c · purify(x + δu), over δ. Steps and ripples that are smaller than the budget
    average out, which is why the probes are as large as the budget.
    """

    threat: ThreatModel
    probes: int = static()

    @classmethod
    def for_each_of(cls, eot: int, threat: ThreatModel) -> "RandomDifferences":
        """Return the estimator for one of `eot` EOT samples, which gets its share of an iteration's probes."""
        return cls(threat, max(-(-PROBES // eot), _FEWEST_PROBES))

    def pull_back(
        self, purify: Purify, keys: Keys, probe_keys: Keys, x: Images, purified: Images, cotangent: Images
    ) -> Images:
        """Estimate the pull-back of `cotangent` at `x`, whose output under `keys` is `purified`."""
        size = self.threat.pixel_change(x[0].size)

        def add_probe(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            own_keys = addressed(probe_keys, Stream.PROBE, index)
            signs = jax.vmap(lambda key: jax.random.rademacher(key, x.shape[1:], x.dtype))(own_keys)
            difference = purify(keys, (x + size * signs).clip(0, 1)) - purified
            response = (cotangent * difference).sum((1, 2, 3), keepdims=True).astype(x.dtype)
            return sums[0] + signs * response, sums[1] + signs, sums[2] + response

        zeros = (jnp.zeros_like(x), jnp.zeros_like(x), jnp.zeros_like(x[:, :1, :1, :1]))
        products, signs, responses = jax.lax.fori_loop(0, self.probes, add_probe, zeros)
        covariance = (products - signs * responses / self.probes) / (self.probes - 1)
        return covariance / jnp.where(size > 0, size, 1)


@jax.custom_vjp
def purify_with_estimate(
    estimator: RandomDifferences, purify: Purify, keys: Keys, probe_keys: Keys, x: Images
) -> Images:
    """Return `purify(keys, x)`, with the estimator's pull-back as its backward pass."""
    return purify(keys, x)


def _forward(
    estimator: RandomDifferences, purify: Purify, keys: Keys, probe_keys: Keys, x: Images
) -> tuple[Images, tuple]:
    purified = purify(keys, x)
    return purified, (estimator, purify, keys, probe_keys, x, purified)


def _backward(residuals: tuple, cotangent: Images) -> tuple[None, None, None, None, Images]:
    estimator, *arguments = residuals
    return None, None, None, None, estimator.pull_back(*arguments, cotangent)


purify_with_estimate.defvjp(_forward, _backward)
