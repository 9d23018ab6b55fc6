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
    """A purifier that runs any sampler. With `size`, images are resized for the chain, and the result is resized back.

    The gradient is exact, unless `by_adjoint` selects the adjoint method or `long_steps` selects the strided gradient.
    If `clips` is true, the result is clipped to [0, 1]. If `merges_rounds` is true, the surrogate is that of Lee and
    Kim 2023, which has one round at each distinct noise level.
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
        """Refuse images whose shape does not suit the weights of the guide's network."""
        check_shape_for(self._guide_calls()[1], shape)

    @property
    def _steps(self) -> int:
        return len(self.sampler.levels(self.horizon)) - 1

    @functools.cached_property
    def _steps_back(self) -> int:
        return len(way_back(self.sampler, self.horizon, self.long_steps).starts) if self.long_steps else self._steps

    @property
    def steps_to_keep(self) -> int:
        """The number of steps that the gradient backpropagates through, or 0 if it cannot keep their activations.

        The adjoint method differentiates at other states than those of the forward pass. A long step of the strided
        gradient cannot reuse the network calls of a guide.
        """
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
    """A chain whose guide has a carry. It has no adjoint gradient, which would have to undo the carry's updates."""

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
    """Build a purifier that adds noise to images and removes it with the reverse diffusion process.

    The purifier maps an image x to the state `√ᾱ (2x - 1) + √(1 - ᾱ) z`, where z is standard normal noise and ᾱ is the
    signal variance at the noise level `horizon`. It then runs the sampler from that level down to level 0, and clips
    the result to [0, 1]. This is the method of Nie et al. 2022, "Diffusion Models for Adversarial Purification".

    Args:
        score: The score model `score(x, s)`, for NHWC states x on the scale from -1 to 1 and a diffusion time s in (0,
            1]. It can be the result of `load_score`, or any JAX function.
        horizon: The noise level at which purification starts, from 1 to 1,000. A paper's t* = 0.1 is 100.
        sampler: The rule for one reverse step: `"euler"`, `"diffpure"`, `"ddpm"`, `"ddim"`, `"posterior"` or `"adbm"`.
            Prefer `"posterior"` if `stride` is above 1.
        stride: The number of noise levels that one step crosses. A larger stride gives fewer, longer steps. A warning
            is logged if the steps are too long for the sampler.

    Returns:
        A function `purify(keys, x)`, which accepts one key per image (see `image_keys`) and images of shape
        `(batch, height, width, channels)` in [0, 1], and returns purified images of the same shape and range. It is a
        pytree, it is compiled, and its forward-mode and reverse-mode derivatives are exact. If the score model needs
        colour images, a grey image is repeated over three channels, and the channels of the result are averaged.

    Raises:
        InputError: If the sampler is unknown, or if `horizon` or `stride` is not a whole number from 1 to 1,000.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
        >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
        (2, 8, 8, 3)
    """
    return warned_of_stride(DiffusionPurifier(as_pytree(score), Sampler(sampler, stride), check_horizon(horizon)))
