"""The purifiers that run one chain on the score model: plain, damped, in several rounds, or guided."""

import abc
import dataclasses
import re
from typing import Any

from jaxpure.diffusion.levels import STEPS, check_horizon
from jaxpure.diffusion.sampler import Sampler
from jaxpure.protocols import Purify, Score
from jaxpure.purifiers import guides
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.options import MAX_ROUNDS, MAX_SIZE, ScoreOptions, TrainedOptions
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, require, same_as, setting


def round_depths(text: str) -> list[int]:
    """Parse the noise level of each round from text such as 30+50. The term 30x4 means four rounds at level 30."""
    terms = [re.fullmatch(r"\s*(\d{1,4})(?:[x*](\d{1,2}))?\s*", term.lower()) for term in text.split("+")]
    depths = [check_horizon(int(term[1])) for term in terms if term for _ in range(int(term[2] or 1))]
    is_valid = all(terms) and 1 <= len(depths) <= MAX_ROUNDS
    require(is_valid, "rounds", text, f"the noise levels of up to {MAX_ROUNDS} rounds, such as 30x4+50")
    return depths


def round_shares(text: str) -> tuple[float, ...]:
    """Parse the noise level of each round as a fraction of the highest one, which is what a `Sampler` expects."""
    depths = round_depths(text)
    return tuple(depth / max(depths) for depth in depths)


@dataclasses.dataclass(kw_only=True)
class ChainOptions(ScoreOptions):
    """The options of a chain that starts from the noised input, at any horizon."""

    horizon: int = same_as(SharedOptions, "horizon")
    stride: int = same_as(SharedOptions, "stride")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.fill_defaults()
        self.make_sampler(None)  # Refuses an unknown sampler.

    def fill_defaults(self) -> None:
        """Set the options whose defaults depend on others."""

    @abc.abstractmethod
    def make_sampler(self, network: Any) -> Sampler:
        """The reverse process, with its guide. If a trained guide's `network` is None, it can only be used to plan."""

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        return DiffusionPurifier(score, self.make_sampler(network), self.horizon, self.size)


@dataclasses.dataclass(kw_only=True)
class DiffusionOptions(ChainOptions):
    """Adds noise to the image up to the horizon, then removes the noise with the reverse diffusion process"""

    sampler: str = same_as(SharedOptions, "sampler")

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride)


@dataclasses.dataclass(kw_only=True)
class DiffPureOptions(ChainOptions):
    """DiffPure adds noise, then solves the reverse SDE with the noise level and time grid of its authors' code"""

    clip: bool = setting(True, "Clip the purified image to [0, 1]. DiffPure's own code does not clip it.")

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler("diffpure", self.stride)

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        return DiffusionPurifier(score, self.make_sampler(network), self.horizon, self.size, clips=self.clip)


@dataclasses.dataclass(kw_only=True)
class ADBMOptions(ChainOptions):
    """ADBM denoises in five deterministic steps, with a --score that 'jaxpure train adbm' has fine-tuned"""

    stride: int = same_as(SharedOptions, "stride", default=20)

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler("adbm", self.stride)


@dataclasses.dataclass(kw_only=True)
class DampedOptions(DiffusionOptions):
    """Runs diffusion purification with the first updates of the reverse process scaled down by alpha"""

    alpha: float = setting(
        0.5,
        "The damping factor, which multiplies the first updates of the chain. 1 means no damping.",
        within=Range(0, 1),
    )
    steps: int | None = setting(
        None,
        "The number of noise levels, counted down from the horizon, whose updates are damped. Default: 30% of "
        "the horizon.",
        within=Range(0, STEPS),
    )

    def make_sampler(self, network: Any) -> Sampler:
        steps = round(0.3 * self.horizon) if self.steps is None else self.steps
        return Sampler(self.sampler, self.stride, damping=(self.alpha, steps))


@dataclasses.dataclass(kw_only=True)
class MultiRoundOptions(DiffusionOptions):
    """Adds noise and denoises several times, with a separate noise level for each round"""

    horizon: int = same_as(SharedOptions, "horizon", default=None)
    sampler: str = same_as(SharedOptions, "sampler", default="ddpm")
    rounds: str = setting(
        "30x4+50x2+125x2",
        "The noise level of each round: 30x4+50 means four rounds at level 30, then one at level 50. If a "
        "horizon is given, all levels are scaled so that the highest equals it.",
    )
    clip: bool = same_as(DiffPureOptions, "clip", help="Clip the purified image to [0, 1]. Lee and Kim do not clip it.")
    surrogate: str = setting(
        "longer",
        "The chain that the surrogate gradient differentiates: every round in longer steps (longer), or one "
        "round at each distinct noise level, as in Lee and Kim 2023 (merged).",
        choices=("longer", "merged"),
    )

    def fill_defaults(self) -> None:
        self.horizon = self.horizon or max(round_depths(self.rounds))

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, round_shares(self.rounds))

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        sampler, merges = self.make_sampler(network), self.surrogate == "merged"
        return DiffusionPurifier(score, sampler, self.horizon, self.size, clips=self.clip, merges_rounds=merges)


@dataclasses.dataclass(kw_only=True)
class GuidedOptions(ChainOptions):
    """The options of a guided chain. A guide modifies an ancestral step, so it needs an ancestral sampler."""

    sampler: str = same_as(SharedOptions, "sampler", default="ddpm", choices=("ddpm", "posterior"))


@dataclasses.dataclass(kw_only=True)
class GDMPOptions(GuidedOptions):
    """GDMP runs several rounds of diffusion purification, guided toward the input by MSE or SSIM"""

    horizon: int = same_as(SharedOptions, "horizon", default=None)
    distance: str = setting(
        "mse", "The distance between the state and the noised input that the guide reduces.", choices=("mse", "ssim")
    )
    rounds: int = setting(
        None,
        "The number of rounds of noising and denoising. Default: 4 with mse, and 2 with ssim.",
        within=Range(1, MAX_ROUNDS),
    )
    strength: float = setting(
        None,
        "The guidance scale, for a distance that is computed per image. Default: 600 with mse, and 10 with ssim.",
        within=Range(0),
    )

    def fill_defaults(self) -> None:
        """Fill in the published horizon, rounds and strength for the distance."""
        horizon, rounds, strength = (36, 4, 600.0) if self.distance == "mse" else (60, 2, 10.0)
        self.horizon, self.rounds = self.horizon or horizon, self.rounds or rounds
        self.strength = strength if self.strength is None else self.strength

    def make_sampler(self, network: Any) -> Sampler:
        guide = guides.GDMP(self.strength, self.distance)
        return Sampler(self.sampler, self.stride, (1.0,) * self.rounds, guide=guide)


@dataclasses.dataclass(kw_only=True)
class ILVROptions(GuidedOptions):
    """ILVR runs a diffusion chain whose steps copy their low frequencies from the noised input"""

    factor: int = setting(
        4,
        "The downsampling factor of the low-pass filter. A larger factor passes only lower frequencies.",
        within=Range(1, MAX_SIZE),
    )
    stop: int = setting(
        20,
        "The noise level at which guidance ends. Steps from this level and below are not guided.",
        within=Range(0, STEPS),
    )

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.ILVR(self.stop, self.factor))


@dataclasses.dataclass(kw_only=True)
class DDAOptions(GuidedOptions):
    """DDA guides a diffusion chain so that its estimate of the clean image has the input's low frequencies"""

    factor: int = same_as(ILVROptions, "factor")
    strength: float = setting(0.1, "The size of the guide's gradient step, per noise level.", within=Range(0))

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.DDA(self.strength, self.factor))


@dataclasses.dataclass(kw_only=True)
class OAPGuidedOptions(TrainedOptions, GuidedOptions):
    """Guides a diffusion chain toward the output of a network trained on the opposite adversarial path"""

    strength: float = setting(
        0.0025,
        "The fraction of the distance to the network's output that the state moves, per noise level.",
        within=Range(0, 1),
    )
    trained_by = ("oap-guided", "oap")
    shipped = "oap-guided"

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.OppositePath(self.strength, network))
