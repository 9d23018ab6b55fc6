"""A study's settings. The defaults are the paper's, and every value is checked when it is set."""

import dataclasses
import logging
import math
from typing import Any

from jaxpure.analysis.gains import check_gains
from jaxpure.attacks.ball import NORMS, check_attack
from jaxpure.diffusion.noise import COUPLINGS
from jaxpure.diffusion.sampler import Sampler, check_horizon
from jaxpure.errors import InputError, choose
from jaxpure.models.tuning import PRECISIONS
from jaxpure.purifiers.catalogue import Chain, Dual, method
from jaxpure.settings import require

_log = logging.getLogger("jaxpure")

EXPERIMENTS = ("trajectory", "injection", "horizon", "damping", "sensitivity")
MAX_STEPS = 1_000_000
"""The most network evaluations per image that one experiment's grid may ask for."""


@dataclasses.dataclass
class Attack:
    """PGD on the classifier alone, from a random start. The step defaults to a quarter of the budget."""

    norm: str = "linf"
    budget: float = 8 / 255
    iterations: int = 20
    step: float | None = None

    def __post_init__(self) -> None:
        self.norm = choose("norm", self.norm, NORMS)
        check_attack(self.norm, self.budget, self.iterations, self.step)
        self.step = self.budget / 4 if self.step is None else self.step


@dataclasses.dataclass
class Experiment:
    """What every experiment has."""

    images: int = 1000
    horizons: tuple[int, ...] = (100, 200, 300, 400)

    def __post_init__(self) -> None:
        require(self.images >= 1, "images", self.images, "1 or more")
        require(bool(self.horizons), "horizons", "empty", "a list of at least one")
        self.horizons = tuple(map(check_horizon, self.horizons))

    @property
    def chains(self) -> int:
        """An upper bound on the chains per horizon and coupling."""
        return 2


@dataclasses.dataclass
class Trajectory(Experiment):
    """The distance between a clean and an attacked chain at every step."""

    horizons: tuple[int, ...] = (200,)


@dataclasses.dataclass
class Injection(Experiment):
    """With the tangent method, shared noise uses finite differences on the first `check_images` only."""

    images: int = 500
    epsilons: tuple[float, ...] = (1e-4, 3e-4, 1e-3)
    positions: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
    method: str = "difference"
    check_images: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.method = choose("method", self.method, ("difference", "tangent"))
        positive = bool(self.epsilons) and all(0 < epsilon < math.inf for epsilon in self.epsilons)
        require(positive, "epsilons", self.epsilons, "above 0 (the null control, ε = 0, is added for you)")
        inside = bool(self.positions) and all(0 <= q < 1 for q in self.positions)
        require(inside, "positions", self.positions, "fractions in [0, 1)")
        require(self.check_images >= 0, "check_images", self.check_images, "0 or more")

    @property
    def chains(self) -> int:
        return 1 + len(self.positions) * len(self.epsilons)


@dataclasses.dataclass
class Damping(Experiment):
    """Each of the first `steps` moves is scaled by `alpha`, for every pair of the two."""

    images: int = 500
    horizons: tuple[int, ...] = (200,)
    alphas: tuple[float, ...] = (0.5, 0.7, 0.9)
    steps: tuple[int, ...] = (20, 40, 60, 80)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(bool(self.alphas) and all(0 <= a <= 1 for a in self.alphas), "alphas", self.alphas, "in [0, 1]")
        require(min(self.steps, default=-1) >= 0, "The damped steps", self.steps, "0 or more")

    @property
    def chains(self) -> int:
        return 2 + 2 * len(self.alphas) * len(self.steps)


@dataclasses.dataclass
class Sensitivity(Experiment):
    """Gains by automatic differentiation."""

    images: int = 500
    horizons: tuple[int, ...] = (100,)
    probes: int = 2
    worst_at: tuple[float, ...] = (0.1, 0.5, 0.9)
    lanczos: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_gains(self.probes, self.worst_at, self.lanczos)

    @property
    def chains(self) -> int:
        return self.probes + 2 * self.lanczos * len(self.worst_at)


@dataclasses.dataclass
class Inputs:
    """The models and images of any run. `batch` is how many states a network takes at once, on each device."""

    score: str = "ddpm-cifar10"
    classifier: str = "cifar10-resnet56"
    data: str = "cifar10"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    image_size: int | None = None
    crop: int | None = None
    offset: int = 0
    subset_seed: int | None = None
    seed: int = 0
    precision: str = "auto"
    batch: int | None = None

    def __post_init__(self) -> None:
        self.precision = choose("precision", self.precision, ("auto", *PRECISIONS))
        for key in ("offset", "subset_seed", "seed"):
            require(0 <= (getattr(self, key) or 0) < 2**31, key, getattr(self, key), "from 0 to 2³¹ - 1")
        require(self.batch is None or self.batch >= 1, "batch", self.batch, "1 or more")


@dataclasses.dataclass
class Study(Inputs):
    """Any set of experiments on one model and data set. A `purifier` stands in for the plain `sampler`."""

    purifier: str | None = None
    coupling: tuple[str, ...] = tuple(COUPLINGS)
    sampler: str = "euler"
    stride: int = 1
    control_images: int = 32
    preview: bool = False
    attack: Attack = dataclasses.field(default_factory=Attack)
    trajectory: Trajectory | None = None
    injection: Injection | None = None
    horizon: Experiment | None = None
    damping: Damping | None = None
    sensitivity: Sensitivity | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampler = Sampler(self.sampler, self.stride).name
        chosen = {choose("coupling", name, COUPLINGS) for name in self.coupling}
        self.coupling = tuple(name for name in COUPLINGS if name in chosen)
        require(bool(self.coupling), "coupling", "empty", "shared, independent or both")
        require(self.control_images >= 0, "control_images", self.control_images, "0 or more")
        if not self.experiments:
            raise InputError(f"The study has no experiment. Add a section: [{'], ['.join(EXPERIMENTS)}].")
        for name, experiment in self.experiments.items():
            size = (
                experiment.chains * len(self.coupling) * sum(len(self.rule(h).levels(h)) for h in experiment.horizons)
            )
            if size > MAX_STEPS:
                raise InputError(f"The {name} grid has up to {size:,} steps per image; the limit is {MAX_STEPS:,}.")
        if self.injection:
            self._warn_of_crowding(self.injection)
            if self.injection.method == "tangent" and "shared" not in self.coupling:
                raise InputError("The tangent method needs shared coupling: with independent noise R has no limit.")

    def _warn_of_crowding(self, injection: Injection) -> None:
        for horizon in injection.horizons:
            levels = [self.rule(horizon).level_at(horizon, q) for q in injection.positions]
            if len(set(levels)) < len(levels):
                _log.warning(
                    "Horizon %d at stride %d has too few steps to tell the positions apart: they fall on levels %s.",
                    *(horizon, self.stride, ", ".join(map(str, levels))),
                )

    def chain(self, horizon: int) -> Chain:
        """The purifier's settings at a horizon."""
        chain = method(
            self.purifier or "diffusion", {"horizon": horizon, "sampler": self.sampler, "stride": self.stride}
        )
        if not isinstance(chain, Chain) or isinstance(chain, Dual):
            hint = " Each path of dual-path is a chain of oap-guided." * isinstance(chain, Dual)
            raise InputError(f"The experiments follow one diffusion chain, and {self.purifier} is not one.{hint}")
        if chain.horizon != horizon or chain.size:
            raise InputError(
                "In an experiment, give --horizons and --crop in place of the purifier's horizon and size."
            )
        return chain

    def rule(self, horizon: int, network: Any = None) -> Sampler:
        """The sampler at a horizon. Without the purifier's trained network, it serves for planning alone."""
        return self.chain(horizon).rule(network)

    @property
    def experiments(self) -> dict[str, Experiment]:
        """The experiments that are to run."""
        return {name: getattr(self, name) for name in EXPERIMENTS if getattr(self, name) is not None}

    @property
    def first_horizon(self) -> int:
        """One of the horizons, for what is the same at all."""
        return next(iter(self.experiments.values())).horizons[0]

    @property
    def attacks(self) -> bool:
        """Whether attacked images, and so a classifier and labels, are needed."""
        return list(self.experiments) != ["injection"]

    def flat(self) -> dict[str, Any]:
        """Every setting that applies, under a dotted name."""
        unused = () if self.attacks else ("attack", "classifier", "mean", "std")
        settings: dict[str, Any] = {}
        for key, value in dataclasses.asdict(self).items():
            if isinstance(value, dict) and key not in unused:
                settings |= {f"{key}.{name}": inner for name, inner in value.items()}
            elif key not in (*EXPERIMENTS, *unused):
                settings[key] = value
        return settings
