"""The dual path of Yeh, Yu and Lu 2024, reconstructed from its Algorithm 1."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import Images, Keys, static
from jaxpure.purifiers.colour import Picture, cloud, transfer, transport_cost
from jaxpure.purifiers.cost import Use


class Round(NamedTuple):
    """The images of one round, in the order they are made."""

    target: Images
    recoloured: Images
    purified: Images
    recoloured_purified: Images
    merged: Images


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DualPath:
    """Each round purifies the image and a copy in the nearest palette's colours, and gives the copy the first's.

    `rounds` holds each round's purifier.
    """

    rounds: tuple[Any, ...]
    palettes: Float[Array, "classes side side 3"]
    side: int = static()

    @property
    def random(self) -> bool:
        """Whether the output depends on the keys."""
        return self.rounds[0].random

    def _targets(self, x: Images) -> Images:
        palettes = self.palettes.astype(x.dtype)
        clouds = jax.vmap(lambda palette: cloud(palette, self.side))(palettes)
        own = jax.lax.map(lambda r: transport_cost(r, r), clouds)

        def nearest(picture: Picture) -> Array:
            return (jax.lax.map(lambda r: transport_cost(cloud(picture, self.side), r), clouds) - own / 2).argmin()

        return palettes[_each(nearest, jax.lax.stop_gradient(x))]

    def _transfer(self, sources: Images, references: Images) -> Images:
        return _each(lambda pair: transfer(pair[0], pair[1], self.side), (sources, references))

    def trace(self, keys: Keys, x: Images, *, deviation: bool = False) -> tuple[Round, Float[Array, " batch"]]:
        """The images of every round, along a new first axis, and the chains' mean deviation if it is asked for."""

        def run(purify: Any, x: Images, index: Array) -> tuple[Images, tuple[Round, Array]]:
            target = self._targets(x)
            recoloured = self._transfer(x, target)
            paths = jnp.concatenate([addressed(keys, Stream.PATH, 2 * index + path) for path in (0, 1)])
            both = jnp.concatenate([x, recoloured])
            both, gaps = (
                purify.with_deviation(paths, both) if deviation else (purify(paths, both), jnp.zeros(len(both)))
            )
            first, second = jnp.split(both, 2)
            merged = self._transfer(second, first)
            return merged, (Round(target, recoloured, first, second, merged), gaps.reshape(2, -1).mean(0))

        x, results = jnp.asarray(x), []
        # Rounds of one depth run as one scan, so that the network is compiled once.
        for _, group in itertools.groupby(enumerate(self.rounds), lambda pair: jax.tree.structure(pair[1])):
            indices, (purify, *_) = zip(*group, strict=True)
            x, result = jax.lax.scan(jax.tree_util.Partial(run, purify), x, jnp.array(indices))
            results.append(result)
        rounds, gaps = jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)
        return rounds, gaps.mean(0)

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return self.trace(keys, x)[0].merged[-1]

    @property
    def uses(self) -> list[Use]:
        """Two paths in every round."""
        return [use._replace(calls=2 * use.calls) for purify in self.rounds for use in purify.uses]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DiffusingDualPath(DualPath):
    """A dual path of chains, with their gradient modes."""

    def with_deviation(self, keys: Keys, x: Images) -> tuple[Images, Float[Array, " batch"]]:
        """Also DiffAttack's loss, over both paths."""
        rounds, deviation = self.trace(keys, x, deviation=True)
        return rounds.merged[-1], deviation

    def surrogate(self, factor: int) -> "DiffusingDualPath":
        """With longer steps in every chain."""
        return dataclasses.replace(self, rounds=tuple(purify.surrogate(factor) for purify in self.rounds))

    def adjoint(self) -> "DiffusingDualPath":
        """With the adjoint method's gradient through every chain."""
        return dataclasses.replace(self, rounds=tuple(purify.adjoint() for purify in self.rounds))


def _each(function: Any, images: Any) -> Array:
    """On a CPU one image at a time, so that its cost matrix stays in the cache."""
    return jax.lax.map(function, images, batch_size=None if jax.default_backend() == "cpu" else 32)
