"""The dual path of Yeh, Yu and Lu 2024, reconstructed from its Algorithm 1."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import check_shape_for, checks_arguments
from jaxpure.contracts.channels import grey_like, repeated
from jaxpure.diffusion.activations import sharing
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import Images, Keys, NetworkCalls, Purify, Score, static
from jaxpure.purifiers.chains import OAPGuidedOptions, round_depths
from jaxpure.purifiers.colour import Picture, cloud, transfer, transport_cost
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.restoring import Restoring
from jaxpure.settings import Range, setting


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
    """A purifier that purifies the image and a recoloured copy of it, and merges the two by colour transfer.

    In each round, the copy gets the colours of the nearest palette. After both are purified, the copy gets the colours
    of the purified image, and becomes the round's result. `rounds` holds each round's purifier.
    """

    rounds: tuple[Any, ...]
    palettes: Float[Array, "classes side side c"]
    side: int = static()

    @property
    def random(self) -> bool:
        """Whether the output depends on the keys."""
        return self.rounds[0].random

    @property
    def channels(self) -> int:
        """The number of channels of the palettes."""
        return self.palettes.shape[3]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images whose shape does not suit the weights of the paths' network."""
        check_shape_for(self.rounds[0], shape)

    def _targets(self, x: Images) -> Images:
        palettes = self.palettes.astype(x.dtype)
        clouds = jax.vmap(lambda palette: cloud(palette, self.side))(palettes)
        own = jax.lax.map(lambda r: transport_cost(r, r), clouds)

        def nearest(picture: Picture) -> Array:
            return (jax.lax.map(lambda r: transport_cost(cloud(picture, self.side), r), clouds) - own / 2).argmin()

        return palettes[_map_images(nearest, jax.lax.stop_gradient(x))]

    def _transfer(self, sources: Images, references: Images) -> Images:
        return _map_images(lambda pair: transfer(pair[0], pair[1], self.side), (sources, references))

    def trace(self, keys: Keys, x: Images, *, deviation: bool = False) -> tuple[Round, Float[Array, " batch"]]:
        """The images of every round, stacked on a new first axis, and with `deviation` DiffAttack's mean loss."""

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

        x, results = repeated(jnp.asarray(x), self.channels), []
        # Rounds of one depth run as one scan, so that the network is compiled once.
        for _, group in itertools.groupby(enumerate(self.rounds), lambda pair: jax.tree.structure(pair[1])):
            indices, (purify, *_) = zip(*group, strict=True)
            with sharing(2 * len(self.rounds)):
                x, result = jax.lax.scan(jax.tree_util.Partial(run, purify), x, jnp.array(indices))
            results.append(result)
        rounds, gaps = jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)
        return rounds, gaps.mean(0)

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return self.trace(keys, x)[0].merged[-1]

    @property
    def steps_to_keep(self) -> int:
        """The steps of both paths in all rounds, or 0 if any round cannot keep its activations."""
        steps = [purify.steps_to_keep for purify in self.rounds]
        return 2 * sum(steps) if all(steps) else 0

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """The network calls of every round, doubled for the two paths."""
        return [calls._replace(times=2 * calls.times) for purify in self.rounds for calls in purify.network_calls]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DiffusingDualPath(DualPath):
    """A dual path whose paths are diffusion chains, so that it supports their gradient modes."""

    def with_deviation(self, keys: Keys, x: Images) -> tuple[Images, Float[Array, " batch"]]:
        """The purified images, and DiffAttack's loss averaged over both paths."""
        rounds, deviation = self.trace(keys, x, deviation=True)
        return grey_like(rounds.merged[-1], x), deviation

    @property
    def stride_warning(self) -> str | None:
        """The stride warning of the first chain that has one."""
        return next(filter(None, (purify.stride_warning for purify in self.rounds)), None)

    def surrogate(self, factor: int) -> "DiffusingDualPath":
        """The dual path with longer steps in every chain."""
        return dataclasses.replace(self, rounds=tuple(purify.surrogate(factor) for purify in self.rounds))

    def adjoint(self) -> "DiffusingDualPath":
        """The dual path with the adjoint method's gradient through every chain."""
        return dataclasses.replace(self, rounds=tuple(purify.adjoint() for purify in self.rounds))

    def strided(self, long_steps: int) -> "DiffusingDualPath":
        """The dual path with the strided gradient through every chain."""
        return dataclasses.replace(self, rounds=tuple(purify.strided(long_steps) for purify in self.rounds))

    def in_one_step(self) -> "DiffusingDualPath":
        """The dual path with every chain cut to one step."""
        return dataclasses.replace(self, rounds=tuple(purify.in_one_step() for purify in self.rounds))


def _map_images(function: Any, images: Any) -> Array:
    """Map a function over images. A CPU processes one image at a time, so that its cost matrix stays in the cache."""
    return jax.lax.map(function, images, batch_size=None if jax.default_backend() == "cpu" else 32)


@dataclasses.dataclass(kw_only=True)
class DualPathOptions(OAPGuidedOptions):
    """Purifies the image and a recoloured copy with oap-guided chains, then merges the two by colour transfer"""

    rounds: str = setting(
        None,
        "The noise level of each round: 50x2 means two rounds at level 50. Default: two rounds at half the horizon.",
    )
    paths: str = setting(
        "chain",
        "How each of the two paths is purified: by a guided diffusion chain, or by the trained network alone.",
        choices=("chain", "network"),
    )
    side: int = setting(
        32,
        "Colour transfer matches a grid of at most this many pixels along each side of an image.",
        within=Range(1, 64),
    )

    def fill_defaults(self) -> None:
        self.rounds = self.rounds or f"{max(1, self.horizon // 2)}x2"
        round_depths(self.rounds)  # Refuses malformed text.

    @property
    def diffuses(self) -> bool:
        return self.paths == "chain"

    def make(self, score: Score | None, network: Any) -> Purify:
        palettes, depths = network.palettes.get_value(), round_depths(self.rounds)
        if not self.diffuses:
            return DualPath((Restoring(network),) * len(depths), palettes, self.side)
        assert score is not None
        chains = tuple(DiffusionPurifier(score, self.make_sampler(network), depth, self.size) for depth in depths)
        return DiffusingDualPath(chains, palettes, self.side)
