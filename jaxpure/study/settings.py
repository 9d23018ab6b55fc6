"""A study's settings. The defaults are the paper's. An experiment's docstring is its command's help."""

import dataclasses
from typing import Any, ClassVar

from jaxpure.attacks.settings import PGDSettings
from jaxpure.errors import InputError
from jaxpure.inputs.settings import ImageCount, InputSettings
from jaxpure.names import Named
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, same_as, setting

COUPLINGS = ("shared", "independent")
ACCURACY_EXPERIMENTS = ("horizon", "damping")
CLASSIFIER_SETTINGS = ("classifier", "mean", "std")
_FRACTION_OF_THE_CHAIN = Range(0, 1, open_high=True)
_ITERATIONS, _MOST_ITERATIONS = 8, 32


@dataclasses.dataclass(kw_only=True)
class Experiment(ImageCount):
    """The settings that every experiment has."""

    horizons: tuple[int, ...] = same_as(
        SharedOptions,
        "horizon",
        default=(100, 200, 300, 400),
        help="The noise levels at which purification starts, each from 1 to 1000.",
    )

    attacks: ClassVar[bool] = True
    """Whether the experiment needs attacked images, and so a classifier and labels."""
    pairs_chains: ClassVar[bool] = True
    """Whether the experiment compares two chains, under each coupling."""
    has_control: ClassVar[bool] = False

    @property
    def chains(self) -> int:
        """An upper bound on the chains per horizon and coupling."""
        return 2


@dataclasses.dataclass(kw_only=True)
class Trajectory(Experiment):
    """Measure the distance between the chains of a clean and an attacked image, at every step."""

    horizons: tuple[int, ...] = same_as(Experiment, "horizons", default=(200,))

    has_control = True


@dataclasses.dataclass(kw_only=True)
class Injection(Experiment):
    """Perturb the chain at several steps, and measure how much each perturbation is amplified at the output."""

    images: int = same_as(Experiment, "images", default=500)
    epsilons: tuple[float, ...] = setting(
        (1e-4, 3e-4, 1e-3),
        "The L2 norms of the injected perturbation.",
        within=Range(0, open_low=True, hint="the control with ε = 0 is added automatically"),
    )
    positions: tuple[float, ...] = setting(
        (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
        "Where to inject the perturbation, as fractions q of the chain: 0 is the horizon, and 1 the output.",
        within=_FRACTION_OF_THE_CHAIN,
    )
    method: str = setting(
        "difference",
        "How the gain is measured: by finite differences, or by tangents (forward-mode derivatives), which give "
        "the limit ε → 0 under shared noise.",
        choices=("difference", "tangent"),
    )
    check_images: int = setting(
        0, "With --method tangent, also measure finite differences on the first N images, as a check.", within=Range(0)
    )

    attacks = False
    has_control = True

    @property
    def chains(self) -> int:
        return 1 + len(self.positions) * len(self.epsilons)


@dataclasses.dataclass(kw_only=True)
class Horizon(Experiment):
    """Measure the accuracy on clean and attacked images after purification, at each horizon."""


@dataclasses.dataclass(kw_only=True)
class Damping(Experiment):
    """Measure the accuracy when the first steps of the chain are damped, and compare it with the undamped chain."""

    images: int = same_as(Experiment, "images", default=500)
    horizons: tuple[int, ...] = same_as(Experiment, "horizons", default=(200,))
    alphas: tuple[float, ...] = setting(
        (0.5, 0.7, 0.9),
        "The damping factors, which multiply the first updates of the chain. 1 means no damping.",
        within=Range(0, 1),
    )
    steps: tuple[int, ...] = setting(
        (20, 40, 60, 80),
        "The numbers K of noise levels, counted down from the horizon, whose updates are damped.",
        within=Range(0),
    )

    @property
    def chains(self) -> int:
        return 2 + 2 * len(self.alphas) * len(self.steps)


@dataclasses.dataclass(kw_only=True)
class Sensitivity(Experiment):
    """Differentiate the chain to measure its gain in random, adversarial and most amplified directions."""

    images: int = same_as(Experiment, "images", default=500)
    horizons: tuple[int, ...] = same_as(Experiment, "horizons", default=(100,))
    probes: int = setting(
        2,
        "The number of random backward passes that the root-mean-square gain is estimated from.",
        within=Range(1, 256),
    )
    worst_at: tuple[float, ...] = setting(
        (0.1, 0.5, 0.9),
        "Where to search for the largest gain, as fractions q of the chain from the horizon. Give 'none' to skip "
        "the search.",
        within=_FRACTION_OF_THE_CHAIN,
        may_be_empty=True,
    )
    lanczos: int | None = setting(
        None,
        "The number of Lanczos iterations in the search for the largest gain, or with --residual their maximum. "
        f"Default: {_ITERATIONS}, or {_MOST_ITERATIONS} with --residual.",
        within=Range(1, 256),
    )
    residual: float | None = setting(
        None,
        "Stop the Lanczos iterations for an image once its relative residual is below this value, such as 0.05.",
        within=Range(0, 1, open_low=True, open_high=True),
    )

    pairs_chains = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lanczos = self.iterations

    @property
    def iterations(self) -> int:
        """The number of Lanczos iterations: `lanczos`, or its default."""
        return self.lanczos or (_ITERATIONS if self.residual is None else _MOST_ITERATIONS)

    @property
    def chains(self) -> int:
        return self.probes + 2 * self.iterations * len(self.worst_at)


EXPERIMENTS: dict[str, type[Experiment]] = {
    "trajectory": Trajectory,
    "injection": Injection,
    "horizon": Horizon,
    "damping": Damping,
    "sensitivity": Sensitivity,
}


@dataclasses.dataclass(kw_only=True)
class Study(InputSettings):
    """Any set of experiments on one model and data set. An experiment runs if the study has its section."""

    purifier: Named | None = setting(
        None,
        "A diffusion purifier to study instead of the plain chain, with its options, such as gdmp:distance=ssim "
        "or file.py:make:strength=0.3.",
        has_options=True,
    )
    coupling: tuple[str, ...] = setting(
        COUPLINGS,
        "Whether two chains that are compared use the same reverse noise (shared) or different noise (independent).",
        choices=COUPLINGS,
    )
    sampler: str = same_as(SharedOptions, "sampler")
    accuracy_sampler: str | None = setting(
        None, "The sampler for the horizon and damping experiments, if it differs from that of the others."
    )
    stride: int = same_as(SharedOptions, "stride")
    control_images: int = setting(
        32, "Run the control, which has no attack or perturbation, on the first N images.", within=Range(0)
    )
    preview: bool = setting(False, "Mark the report as a preview.")
    attack: PGDSettings = dataclasses.field(default_factory=PGDSettings)
    trajectory: Trajectory | None = None
    injection: Injection | None = None
    horizon: Horizon | None = None
    damping: Damping | None = None
    sensitivity: Sensitivity | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attack = dataclasses.replace(self.attack, step=self.attack.step_size)
        if not self.experiments:
            raise InputError(
                f"The study has no experiment. Add at least one of these sections: [{'], ['.join(EXPERIMENTS)}]."
            )
        if self.injection and self.injection.method == "tangent" and "shared" not in self.coupling:
            raise InputError(
                "The tangent method needs shared coupling, because with independent noise the gain has no limit as "
                "ε → 0. Add shared to --coupling, or use --method difference."
            )

    @property
    def experiments(self) -> dict[str, Experiment]:
        """The experiments that are to run."""
        return {name: getattr(self, name) for name in EXPERIMENTS if getattr(self, name) is not None}

    @property
    def images(self) -> int:
        """The largest number of images that any of the experiments uses."""
        return max(experiment.images for experiment in self.experiments.values())

    @property
    def first_horizon(self) -> int:
        """One of the study's horizons, for looking up what does not depend on the horizon."""
        return next(iter(self.experiments.values())).horizons[0]

    @property
    def attacks(self) -> bool:
        """Whether any experiment needs attacked images."""
        return any(experiment.attacks for experiment in self.experiments.values())

    @property
    def stops_early(self) -> bool:
        return bool(self.sensitivity and self.sensitivity.worst_at and self.sensitivity.residual)

    def seen_by(self, experiment: str) -> "Study":
        """A copy of the study, with the `sampler` that this experiment uses."""
        measures_accuracy = experiment in ACCURACY_EXPERIMENTS
        return dataclasses.replace(self, sampler=(measures_accuracy and self.accuracy_sampler) or self.sampler)

    @property
    def unused(self) -> set[str]:
        """The dotted names of the experiments' settings that have no effect, given the other settings."""
        experiments, injection = self.experiments.values(), self.injection
        takes_tangents = injection is not None and injection.method == "tangent"
        only_tangents = injection and takes_tangents and not injection.check_images and self.coupling == ("shared",)
        controlled = self.trajectory or (injection and not only_tangents)
        is_unused = {
            "coupling": not any(experiment.pairs_chains for experiment in experiments),
            "control_images": not controlled,
            "injection.check_images": injection and not takes_tangents,
            "injection.epsilons": only_tangents,
            "sensitivity.lanczos": self.sensitivity and not self.sensitivity.worst_at,
            "sensitivity.residual": self.sensitivity and not self.sensitivity.worst_at,
        }
        return {name for name, unused in is_unused.items() if unused}

    def flat(self, *, with_attack: bool = False) -> dict[str, Any]:
        """The settings under dotted names. The attack's are included only if the study attacks, or `with_attack`."""
        unused = ("adopt",) if self.attacks or with_attack else ("adopt", "attack", *CLASSIFIER_SETTINGS)
        settings: dict[str, Any] = {}
        for key, value in self.as_stored().items():
            if isinstance(value, dict) and key not in unused:
                settings |= {f"{key}.{name}": inner for name, inner in value.items()}
            elif key not in (*EXPERIMENTS, *unused):
                settings[key] = value
        return settings
