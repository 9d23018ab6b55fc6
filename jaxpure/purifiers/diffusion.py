"""Purification by noising an image and running the reverse process (Nie et al. 2022)."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import check_shape_for, checks_arguments
from jaxpure.contracts.channels import declared_channels
from jaxpure.diffusion.activations import is_keeping
from jaxpure.diffusion.adjoint import denoise_adjoint
from jaxpure.diffusion.chain import denoise, noised, reverse_noise
from jaxpure.diffusion.levels import check_horizon
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Anchor, Sampler
from jaxpure.diffusion.step import stack
from jaxpure.diffusion.strided import denoise_strided, denoise_strided_keeping, way_back
from jaxpure.diffusion.sweeps import stored_chain
from jaxpure.protocols import ChecksStride, HasGuideCost, Images, Keys, NetworkCalls, Purify, Score, as_pytree, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.scaling import as_given, as_score_takes
from jaxpure.purifiers.settings import SharedOptions

_log = logging.getLogger("jaxpure")
_DEEPEST_STEPS = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DiffusionPurifier:
    """Any sampler as a purifier. With a `size`, the chain runs on the image scaled to it, and is scaled back.

    The gradient is exact, unless it is taken `by_adjoint` or in `long_steps`. The result is in [0, 1] if it `clips`.
    If it `merges_rounds`, its surrogate is that of Lee and Kim 2023, which has one round of each depth.
    """

    score: Score
    sampler: Sampler
    horizon: int = static()
    size: int | None = static(None)
    by_adjoint: bool = static(False)
    long_steps: int | None = static(None)
    clips: bool = static(True)
    merges_rounds: bool = static(False)

    random = True

    def _chain_input(self, x: Images) -> Images:
        return as_score_takes(self.score, x, self.size, self.channels)

    def _run(self, keys: Keys, x: Images) -> tuple[Images, Array | None]:
        inside = self._chain_input(x)
        start, anchor = noised(self.sampler, self.horizon, keys, inside), Anchor(keys, 2 * inside - 1)
        steps, states = stack(self.sampler.steps(self.horizon)), None
        if self.by_adjoint:
            undoing = stack(self.sampler.steps(self.horizon, undoing=True))
            final = denoise_adjoint(self.score, self.sampler, steps, undoing, start, anchor)
        elif self.long_steps and not ((is_keeping() or self.sampler.carries) and self._steps_back == self._steps):
            back = way_back(self.sampler, self.horizon, self.long_steps)
            as_scan = self.sampler.carries or (is_keeping() and self.steps_to_keep)
            run = denoise_strided_keeping if as_scan else denoise_strided
            final = run(self.score, self.sampler, steps, back, start, anchor)
        else:
            final, states = denoise(self.score, self.sampler, steps, start, reverse_noise(keys, start), anchor)
        return as_given(final, x, clips=self.clips), states

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return self._run(keys, x)[0]

    def with_deviation(self, keys: Keys, x: Images) -> tuple[Images, Float[Array, " batch"]]:
        """The purified images, and DiffAttack's loss: the mean squared gap between the chain and the noised input."""
        purified, states = self._run(keys, x)
        inside = jax.lax.stop_gradient(2 * self._chain_input(x) - 1)
        # Before a later round's first step, the state has not been noised again yet.
        levels = [0 if step.renoise_sigma else step.level for step in self.sampler.steps(self.horizon)]
        scales = np.array([self.sampler.scales(level) for level in levels], x.dtype)
        alpha, sigma = scales.T.reshape(2, len(levels), 1, 1, 1, 1)
        forward = alpha * inside + sigma * normal(keys, Stream.FORWARD, self.horizon, inside)
        return purified, jnp.square(states - forward).mean((0, 2, 3, 4))

    def surrogate(self, factor: int) -> "DiffusionPurifier":
        """The purifier at the same noise level, with steps `factor` times as long, or else with its rounds merged."""
        if self.merges_rounds:
            return dataclasses.replace(self, sampler=self.sampler.merged(self.horizon, _DEEPEST_STEPS))
        stride = min(self.sampler.stride * factor, self.horizon)
        return dataclasses.replace(self, sampler=dataclasses.replace(self.sampler, stride=stride))

    def adjoint(self) -> "DiffusionPurifier":
        """The purifier with the same outputs, and with the adjoint method's gradient."""
        return dataclasses.replace(self, by_adjoint=True)

    def strided(self, long_steps: int) -> "DiffusionPurifier":
        """The purifier with the same outputs, and a gradient that crosses each round in `long_steps` steps."""
        return dataclasses.replace(self, long_steps=long_steps)

    def in_one_step(self) -> "DiffusionPurifier":
        """The purifier with one posterior step per round. Damping is left out, since no later step would undo it."""
        short = Sampler("posterior", self.horizon, self.sampler.rounds, guide=self.sampler.guide)
        return dataclasses.replace(self, sampler=short)

    def check_finite(self, keys: Keys, x: Images) -> None:
        """Raise a `NonFiniteError` that names the step, if a state is not finite."""
        stored_chain(self.score, self.sampler, self.horizon, keys, self._chain_input(x))

    @property
    def stride_warning(self) -> str | None:
        """The warning for the user if the steps are too long for the sampler, or else None."""
        return self.sampler.stride_warning(self.horizon)

    def _guide_calls(self) -> tuple[int, Any]:
        guide = self.sampler.guide
        return guide.calls_per_step() if isinstance(guide, HasGuideCost) else (0, None)

    @property
    def channels(self) -> int | None:
        """The channels that the score declares, or else those that the guide's network declares."""
        return declared_channels(self.score) or declared_channels(self._guide_calls()[1])

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images that the weights of the guide's network are not for."""
        check_shape_for(self._guide_calls()[1], shape)

    @property
    def _steps(self) -> int:
        return len(self.sampler.levels(self.horizon)) - 1

    @functools.cached_property
    def _steps_back(self) -> int:
        return len(way_back(self.sampler, self.horizon, self.long_steps).starts) if self.long_steps else self._steps

    @property
    def steps_to_keep(self) -> int:
        """The adjoint goes back over other states, and a long step shares no work with a guide's network calls."""
        is_unshared = self._steps_back < self._steps and isinstance(self.sampler.guide, HasGuideCost)
        return 0 if self.by_adjoint or is_unshared else self._steps_back

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """The calls of the score network, and of the guide's own network if it has one."""
        steps, share = self._steps, self._steps_back / self._steps
        further_passes, guide_network = self._guide_calls()
        of_score = NetworkCalls(steps * (1 + further_passes), parameters(self.score), steps, share)
        if guide_network is None:
            return [of_score]
        return [of_score, NetworkCalls(steps, parameters(guide_network), differentiated=share)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CarryingPurifier(DiffusionPurifier):
    """A chain whose guide has a carry. The adjoint method could not undo a step's change to it."""

    adjoint = None  # type: ignore[assignment]


def warned_of_stride(purify: Purify) -> Purify:
    """Log the purifier's `stride_warning` if it has one, and return the purifier."""
    if isinstance(purify, ChecksStride) and purify.stride_warning:
        _log.warning("%s", purify.stride_warning)
    return purify


def diffusion_purifier(
    score: Score,
    horizon: int = SharedOptions.horizon,
    *,
    sampler: str = SharedOptions.sampler,
    stride: int = SharedOptions.stride,
) -> Purify:
    """Return `purify(keys, x)`: noise NHWC images in [0, 1] to level `horizon` of 1,000, then denoise them.

    `sampler` is "euler", "diffpure", "ddpm", "ddim" or "posterior", which is best where `stride` makes the steps
    fewer and longer. The result is clipped to [0, 1]. The purifier is a pytree, compiled, and exactly
    differentiable in both modes. For a colour score, grey images are repeated, and the result's channels averaged.

    >>> import jaxpure, jax.numpy as jnp
    >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
    >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
    (2, 8, 8, 3)
    """
    return warned_of_stride(DiffusionPurifier(as_pytree(score), Sampler(sampler, stride), check_horizon(horizon)))
