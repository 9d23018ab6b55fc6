"""FreqPure (Pei et al. 2025): each step's estimate takes its lowest frequencies from the round's denoised input."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.denoiser import denoised
from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Anchor, Rule, Sampler
from jaxpure.diffusion.schedule import integrated_beta
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images, Purify, Score, static
from jaxpure.purifiers.chains import round_depths, round_shares
from jaxpure.purifiers.diffusion import CarryingPurifier, DiffusionPurifier
from jaxpure.purifiers.options import ScoreOptions
from jaxpure.settings import Range, setting

_REFERENCE_SIGMA = math.sqrt(math.expm1(integrated_beta(51 / STEPS)))


def _within(radius: float, x: Images) -> np.ndarray:
    """Whether each integer frequency of the images lies within the radius."""
    rows, columns = (np.fft.fftfreq(side, 1 / side).round() for side in x.shape[1:3])
    return (np.hypot(rows[:, None], columns) <= radius)[..., None]


def _polar(spectrum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The amplitude and the phase, whose derivatives are 0 and not undefined at a coefficient of 0."""
    is_zero = spectrum == 0
    safe = jnp.where(is_zero, 1, spectrum)
    return jnp.where(is_zero, 0, jnp.abs(safe)), jnp.angle(safe)


def with_low_frequencies(x: Images, reference: Images, radius: float, phase_radius: float, slack: float) -> Images:
    """Replace the low frequencies of x by those of `reference`.

    Amplitudes are copied up to the frequency `radius`. Up to `phase_radius`, phases are limited to within `slack` of
    the reference's.
    """
    own, other = (jnp.fft.fft2(images, axes=(1, 2)) for images in (x, reference))
    if radius == phase_radius and not slack:
        spectrum = jnp.where(_within(radius, x), other, own)
    else:
        (amplitude, phase), (other_amplitude, other_phase) = _polar(own), _polar(other)
        limited = other_phase + _polar(own * other.conj())[1].clip(-slack, slack)
        amplitude = jnp.where(_within(radius, x), other_amplitude, amplitude)
        spectrum = amplitude * jnp.exp(1j * jnp.where(_within(phase_radius, x), limited, phase))
    return jnp.abs(jnp.fft.ifft2(spectrum, axes=(1, 2)).real).clip(0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowFrequencies:
    """A guide whose carry is the round's input. Each step noises and denoises that input to get its reference."""

    radius: float = static()
    phase_radius: float = static()
    phase_slack: float = static()

    def first_carry(self, image: Images) -> Images:
        """The input of the first round is the input of the purifier."""
        return image

    def calls_per_step(self) -> tuple[int, None]:
        """Computing the reference costs one more call of the score network."""
        return 1, None

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor, round_input: Images) -> tuple[Images, Images]:
        moved, estimate = rule(x)
        noised = round_input + _REFERENCE_SIGMA * normal(anchor.keys, Stream.GUIDE, step.t, x)
        both = to_images(estimate), to_images(denoised(rule.score, noised, _REFERENCE_SIGMA))
        corrected = 2 * with_low_frequencies(*both, self.radius, self.phase_radius, self.phase_slack) - 1
        moved = (moved + step.signal_after * (corrected - estimate)).astype(x.dtype)
        return moved, jnp.where(step.after == 0, moved, round_input)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FreqPure(CarryingPurifier):
    """FreqPure's chain, with the surrogate that its authors attack."""

    def surrogate(self, factor: int) -> DiffusionPurifier:
        """The authors' surrogate: one round at the highest noise level, in one step. `factor` is ignored."""
        return dataclasses.replace(self, sampler=Sampler("posterior", self.horizon, guide=self.sampler.guide))

    def in_one_step(self) -> DiffusionPurifier:
        """The surrogate. One step for each of ten rounds would cost ten times as much."""
        return self.surrogate(1)


@dataclasses.dataclass(kw_only=True)
class FreqPureOptions(ScoreOptions):
    """FreqPure runs rounds of diffusion purification that preserve the lowest frequencies of each round's input"""

    rounds: str = setting(
        "20x5+50x5", "The noise level of each round: 20x5+50x5 means five rounds at level 20, then five at level 50."
    )
    steps: int = setting(5, "The number of denoising steps in each round.", within=Range(1, STEPS))
    radius: float = setting(
        3.0,
        "The highest spatial frequency, in cycles per image, whose amplitude is taken from the input.",
        within=Range(0),
    )
    phase_radius: float = setting(
        None,
        "The highest spatial frequency, in cycles per image, whose phase is taken from the input. Default: the "
        "value of radius.",
        within=Range(0),
    )
    phase_slack: float = setting(
        0.0,
        "How far the phase of a low frequency may differ from the input's phase, in radians.",
        within=Range(0, math.pi),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.phase_radius = self.radius if self.phase_radius is None else self.phase_radius
        round_depths(self.rounds)  # Refuses malformed text.

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        depths = round_depths(self.rounds)
        sampler = Sampler(
            "posterior",
            rounds=round_shares(self.rounds),
            guide=LowFrequencies(self.radius, self.phase_radius, self.phase_slack),
            strides=tuple(math.ceil(depth / self.steps) for depth in depths),
        )
        return FreqPure(score, sampler, max(depths), self.size)
