"""Purifiers by name, with their options. A name with options is written `gdmp:distance=ssim:rounds=2`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jaxpure.diffusion.sampler import Guide, Sampler, check_horizon
from jaxpure.errors import InputError, choose
from jaxpure.protocols import Purify, Score
from jaxpure.purifiers import adp, baselines, ebm, guides, jpeg
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.dual_path import DiffusingDualPath, DualPath
from jaxpure.purifiers.restoring import Restoring
from jaxpure.settings import build, proper_keys, require

MAX_ROUNDS, MAX_STEPS, MAX_SIZE = 100, 100_000, 1024


def _within(settings: Any, **ranges: tuple[float, float]) -> None:
    for key, (low, high) in ranges.items():
        value = getattr(settings, key)
        rule = f"from {low:g} to {high:g}" if high < math.inf else f"{low:g} or more"
        require(value is None or (low <= value <= high and math.isfinite(value)), key, value, rule)


def _depths(text: str) -> list[int]:
    """Levels written as 30+50, where 30x4 stands for four rounds of 30."""
    terms = [re.fullmatch(r"\s*(\d{1,4})(?:[x*](\d{1,2}))?\s*", term.lower()) for term in text.split("+")]
    depths = [check_horizon(int(term[1])) for term in terms if term for _ in range(int(term[2] or 1))]
    require(
        all(terms) and 1 <= len(depths) <= MAX_ROUNDS, "rounds", text, f"up to {MAX_ROUNDS} levels, such as 30x4+50"
    )
    return depths


@dataclasses.dataclass
class Method:
    """No purification: the bare classifier"""

    trained_by: ClassVar[tuple[str, ...]] = ()
    """The `jaxpure train` commands whose models it takes."""

    @property
    def diffuses(self) -> bool:
        """Whether it needs the score model."""
        return False

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        """The purifier, given a way to load the score model, and its own trained network."""
        return baselines.Identity()


@dataclasses.dataclass
class Chain(Method):
    """What every purifier on the score model has. `size` scales images to the model's size and back."""

    horizon: int = 100
    stride: int = 1
    size: int | None = None

    def __post_init__(self) -> None:
        check_horizon(self.horizon)
        _within(self, size=(1, MAX_SIZE))
        self.rule(None)

    @property
    def diffuses(self) -> bool:
        return True

    def guide(self, network: Any) -> Guide | None:
        """The transform of the step rule."""
        return None

    def rule(self, network: Any) -> Sampler:
        """The sampler."""
        return Sampler("ddpm", self.stride, guide=self.guide(network))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return DiffusionPurifier(score(), self.rule(network), self.horizon, self.size)


@dataclasses.dataclass
class Diffusion(Chain):
    """Noising, then the reverse process"""

    sampler: str = "euler"

    def rule(self, network: Any) -> Sampler:
        return Sampler(self.sampler, self.stride)


@dataclasses.dataclass
class DiffPure(Chain):
    """The same on DiffPure's noise level and time grid"""

    def rule(self, network: Any) -> Sampler:
        return Sampler("diffpure", self.stride)


@dataclasses.dataclass
class Damped(Diffusion):
    """The first moves of the chain scaled by alpha"""

    alpha: float = 0.5
    steps: int | None = None

    def rule(self, network: Any) -> Sampler:
        _within(self, alpha=(0, 1), steps=(0, 1000))
        steps = round(0.3 * self.horizon) if self.steps is None else self.steps
        return Sampler(self.sampler, self.stride, damping=(self.alpha, steps))


@dataclasses.dataclass
class MultiRound(Diffusion):
    """Several rounds of noising and denoising"""

    horizon: int = None  # type: ignore[assignment]
    sampler: str = "ddpm"
    rounds: str = "30x4+50x2+125x2"

    def __post_init__(self) -> None:
        self.horizon = max(_depths(self.rounds)) if self.horizon is None else self.horizon
        super().__post_init__()

    def rule(self, network: Any) -> Sampler:
        depths = _depths(self.rounds)
        return Sampler(self.sampler, self.stride, tuple(depth / max(depths) for depth in depths))


@dataclasses.dataclass
class GDMP(Chain):
    """Rounds guided toward the input, by MSE or SSIM"""

    horizon: int = None  # type: ignore[assignment]
    distance: str = "mse"
    rounds: int = None  # type: ignore[assignment]
    strength: float = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.distance = choose("distance", self.distance, ("mse", "ssim"))
        published = (36, 4, 600.0) if self.distance == "mse" else (60, 2, 10.0)
        for key, value in zip(("horizon", "rounds", "strength"), published, strict=True):
            setattr(self, key, value if getattr(self, key) is None else getattr(self, key))
        _within(self, rounds=(1, MAX_ROUNDS), strength=(0, math.inf))
        super().__post_init__()

    def rule(self, network: Any) -> Sampler:
        return Sampler("ddpm", self.stride, (1.0,) * self.rounds, guide=guides.GDMP(self.strength, self.distance))


@dataclasses.dataclass
class ILVR(Chain):
    """Low frequencies taken from the noised input"""

    factor: int = 4
    stop: int = 20

    def guide(self, network: Any) -> Guide:
        _within(self, factor=(1, MAX_SIZE), stop=(0, 1000))
        return guides.ILVR(self.stop, self.factor)


@dataclasses.dataclass
class DDA(Chain):
    """The estimate's low frequencies guided to the input's"""

    factor: int = 4
    strength: float = 0.1

    def guide(self, network: Any) -> Guide:
        _within(self, factor=(1, MAX_SIZE), strength=(0, math.inf))
        return guides.DDA(self.strength, self.factor)


@dataclasses.dataclass
class OAPGuided(Chain):
    """A chain guided by the opposite-path network"""

    weights: str | None = None
    strength: float = 0.0025
    trained_by = ("oap-guided", "oap")

    def guide(self, network: Any) -> Guide:
        _within(self, strength=(0, 1))
        return guides.OppositePath(self.strength, network)


@dataclasses.dataclass
class Dual(OAPGuided):
    """Two such chains, joined by colour transfer"""

    rounds: str | None = None
    paths: str = "chain"
    side: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.paths = choose("paths", self.paths, ("chain", "network"))
        self.rounds = self.rounds or f"{max(1, self.horizon // 2)}x2"
        _depths(self.rounds)
        _within(self, side=(1, 64))

    @property
    def diffuses(self) -> bool:
        return self.paths == "chain"

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        palettes, depths = network.palettes.get_value(), _depths(self.rounds or "")
        if not self.diffuses:
            return DualPath((Restoring(network),) * len(depths), palettes, self.side)
        chains = tuple(DiffusionPurifier(score(), self.rule(network), depth, self.size) for depth in depths)
        return DiffusingDualPath(chains, palettes, self.side)


@dataclasses.dataclass
class Disco(Method):
    """A network from attacked to clean images"""

    weights: str | None = None
    cascade: int = 1
    trained_by = ("disco",)

    def __post_init__(self) -> None:
        _within(self, cascade=(1, MAX_ROUNDS))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return Restoring(network, self.cascade)


@dataclasses.dataclass
class OAP(Disco):
    """The same, trained toward the opposite adversarial path"""

    trained_by = ("oap", "oap-guided")  # type: ignore[assignment]


@dataclasses.dataclass
class ADP(Method):
    """Noise, then denoising with adaptive step sizes"""

    weights: str | None = None
    sigma: float = 0.25
    steps: int = 10
    trained_by = ("adp",)

    def __post_init__(self) -> None:
        _within(self, sigma=(0, 1), steps=(0, MAX_STEPS))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return adp.ADP(network, self.sigma, self.steps)


@dataclasses.dataclass
class EBM(Method):
    """Langevin dynamics on a learned energy"""

    weights: str | None = None
    steps: int = 1500
    trained_by = ("ebm",)

    def __post_init__(self) -> None:
        _within(self, steps=(0, MAX_STEPS))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return ebm.EBM(network, self.steps)


@dataclasses.dataclass
class JPEG(Method):
    """Baseline: JPEG compression"""

    quality: int = 50

    def __post_init__(self) -> None:
        _within(self, quality=(1, 100))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return jpeg.JPEG(self.quality)


@dataclasses.dataclass
class Blur(Method):
    """Baseline: a Gaussian blur"""

    sigma: float = 0.7

    def __post_init__(self) -> None:
        _within(self, sigma=(0.01, 32))

    def make(self, score: Callable[[], Score], network: Any) -> Purify:
        return baselines.Blur(self.sigma)


PURIFIERS: dict[str, type[Method]] = {
    "none": Method,
    "diffusion": Diffusion,
    "diffpure": DiffPure,
    "damped": Damped,
    "multi-round": MultiRound,
    "gdmp": GDMP,
    "ilvr": ILVR,
    "dda": DDA,
    "oap": OAP,
    "oap-guided": OAPGuided,
    "dual-path": Dual,
    "disco": Disco,
    "adp": ADP,
    "ebm": EBM,
    "jpeg": JPEG,
    "blur": Blur,
}


def summary_of(name: str) -> str:
    """What a purifier is, and the names of its options."""
    options = ", ".join(field.name for field in dataclasses.fields(PURIFIERS[name]))
    return f"{PURIFIERS[name].__doc__}{f' ({options})' if options else ''}"


def split_name(text: str) -> tuple[str, dict[str, str]]:
    """The name and the options of "name:key=value:key=value"."""
    name, *pairs = re.split(r":(?=\s*[\w-]+\s*=)", text.strip())
    options = {key.strip().lower(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
    if len(options) < len(pairs):
        raise InputError(f"{text} gives an option twice.")
    return name, options


def method(text: str, defaults: Mapping[str, Any] = {}, **options: Any) -> Method:  # noqa: B006
    """A named purifier's settings. Of the `defaults`, those apply that it has and that `text` does not give."""
    name, written = split_name(text)
    kind = PURIFIERS[name := choose("purifier", name, PURIFIERS)]
    own = {field.name for field in dataclasses.fields(kind)}
    if not own and (written or options):
        raise InputError(f"The purifier {name} has no options.")
    fitting = {key: value for key, value in defaults.items() if key in own and value is not None}
    return build(kind, fitting | proper_keys(name, written | options, kind))
