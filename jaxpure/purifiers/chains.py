"""The purifiers that are one chain on the score model: plain, damped, in several rounds, or guided."""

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
    """Parse the rounds' levels from text such as 30+50, where 30x4 stands for four rounds of 30."""
    terms = [re.fullmatch(r"\s*(\d{1,4})(?:[x*](\d{1,2}))?\s*", term.lower()) for term in text.split("+")]
    depths = [check_horizon(int(term[1])) for term in terms if term for _ in range(int(term[2] or 1))]
    is_valid = all(terms) and 1 <= len(depths) <= MAX_ROUNDS
    require(is_valid, "rounds", text, f"up to {MAX_ROUNDS} levels, such as 30x4+50")
    return depths


def round_shares(text: str) -> tuple[float, ...]:
    """Parse the rounds' levels as shares of the deepest one, which is how a `Sampler` takes them."""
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
        """The reverse process, with its guide. Without the guide's trained network, it serves for planning alone."""

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        return DiffusionPurifier(score, self.make_sampler(network), self.horizon, self.size)


@dataclasses.dataclass(kw_only=True)
class DiffusionOptions(ChainOptions):
    """Noising, then the reverse process"""

    sampler: str = same_as(SharedOptions, "sampler")

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride)


@dataclasses.dataclass(kw_only=True)
class DiffPureOptions(ChainOptions):
    """The same on DiffPure's noise level and time grid"""

    clip: bool = setting(True, "Clip the result to [0, 1], which DiffPure does not.")

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler("diffpure", self.stride)

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        return DiffusionPurifier(score, self.make_sampler(network), self.horizon, self.size, clips=self.clip)


@dataclasses.dataclass(kw_only=True)
class ADBMOptions(ChainOptions):
    """ADBM's five deterministic steps, for a --score that 'jaxpure train adbm' has fine-tuned"""

    stride: int = same_as(SharedOptions, "stride", default=20)

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler("adbm", self.stride)


@dataclasses.dataclass(kw_only=True)
class DampedOptions(DiffusionOptions):
    """The first moves of the chain scaled by alpha"""

    alpha: float = setting(0.5, "The damping factor a.", within=Range(0, 1))
    steps: int | None = setting(None, "How many are damped. Default: 30% of the horizon.", within=Range(0, STEPS))

    def make_sampler(self, network: Any) -> Sampler:
        steps = round(0.3 * self.horizon) if self.steps is None else self.steps
        return Sampler(self.sampler, self.stride, damping=(self.alpha, steps))


@dataclasses.dataclass(kw_only=True)
class MultiRoundOptions(DiffusionOptions):
    """Several rounds of noising and denoising"""

    horizon: int = same_as(SharedOptions, "horizon", default=None)
    sampler: str = same_as(SharedOptions, "sampler", default="ddpm")
    rounds: str = setting("30x4+50x2+125x2", "Each round's level. A horizon scales them all.")
    clip: bool = same_as(DiffPureOptions, "clip", help="Clip the result to [0, 1], which Lee and Kim do not.")
    surrogate: str = setting(
        "longer",
        "The surrogate has longer steps, or one round of each level, as Lee and Kim's has.",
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
    """A guide transforms an ancestral step, so only the two ancestral samplers will do."""

    sampler: str = same_as(SharedOptions, "sampler", default="ddpm", choices=("ddpm", "posterior"))


@dataclasses.dataclass(kw_only=True)
class GDMPOptions(GuidedOptions):
    """Rounds guided toward the input, by MSE or SSIM"""

    horizon: int = same_as(SharedOptions, "horizon", default=None)
    distance: str = setting("mse", "The distance to the noised input.", choices=("mse", "ssim"))
    rounds: int = setting(None, "How often the chain runs.", within=Range(1, MAX_ROUNDS))
    strength: float = setting(None, "The guide's scale, per image.", within=Range(0))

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
    """Low frequencies taken from the noised input"""

    factor: int = setting(4, "How far the low-pass filter shrinks the image.", within=Range(1, MAX_SIZE))
    stop: int = setting(20, "The level at which guidance ends.", within=Range(0, STEPS))

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.ILVR(self.stop, self.factor))


@dataclasses.dataclass(kw_only=True)
class DDAOptions(GuidedOptions):
    """The estimate's low frequencies guided to the input's"""

    factor: int = same_as(ILVROptions, "factor")
    strength: float = setting(0.1, "The guide's step per level.", within=Range(0))

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.DDA(self.strength, self.factor))


@dataclasses.dataclass(kw_only=True)
class OAPGuidedOptions(TrainedOptions, GuidedOptions):
    """A chain guided by the opposite-path network"""

    strength: float = setting(0.0025, "The share of the way to the network's output, per level.", within=Range(0, 1))
    trained_by = ("oap-guided", "oap")
    shipped = "oap-guided"

    def make_sampler(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride, guide=guides.OppositePath(self.strength, network))
