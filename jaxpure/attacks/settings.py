"""The settings of attacks: the threat model, the iterations and the step size."""

import dataclasses
from collections.abc import Iterable

from jaxpure.errors import InputError
from jaxpure.settings import Range, Settings, same_as, setting
from jaxpure.threats.norms import NORMS, USUAL_NORMS

MAX_ITERATIONS, MAX_DRAWS = 1_000_000, 10_000
IMAGENET_SIDE = 224


def _check_scale(norm: str, budgets: Iterable[float], step: float | None) -> None:
    for name, size in (*(("budget", budget) for budget in budgets), ("step", step)):
        if size and size >= (own := NORMS[norm]).limit:
            raise InputError(f"Under {own.title}, a {name} of {size:g} {own.beyond_limit.format(size=size)}")


def standard_budget(norm: str, *, imagenet: bool = False) -> float:
    """The norm's usual budget. Under L∞ that is RobustBench's 8/255, or 4/255 on ImageNet."""
    return 4 / 255 if imagenet and norm == "linf" else NORMS[norm].budget


def step_within(budget: float, step: float | None) -> float:
    """Return the step size that was asked for, or by default a quarter of the budget."""
    return budget / 4 if step is None else step


@dataclasses.dataclass(kw_only=True)
class PGDSettings(Settings):
    """The settings of PGD on the classifier alone."""

    norm: str = setting("linf", "The norm that measures the size of a perturbation.", choices=USUAL_NORMS)
    budget: float = setting(
        8 / 255,
        "The largest perturbation (ε) that the attack may make, with pixels from 0 to 1.",
        within=Range(0),
        example="0.03 or 8/255",
    )
    iterations: int = setting(20, "The number of attack iterations.", within=Range(0))
    step: float | None = setting(
        None, "The step size of PGD. Default: a quarter of the budget.", within=Range(0), example="2/255"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_scale(self.norm, [self.budget], self.step)

    @property
    def step_size(self) -> float:
        """The step size: `step`, or by default a quarter of the budget."""
        return step_within(self.budget, self.step)


@dataclasses.dataclass(kw_only=True)
class AttackSettings(Settings):
    """The settings of any attack on a purifier followed by a classifier."""

    norm: str = same_as(PGDSettings, "norm", choices=NORMS)
    budget: tuple[float, ...] = same_as(
        PGDSettings,
        "budget",
        default=None,
        help="The largest perturbation (ε) that an attack may make, with pixels from 0 to 1. A list, as in "
        "4/255,8/255, evaluates each budget. Default: 8/255 under linf, 0.5 under l2, 12 under l1, and 0.05 "
        "under flow and lpips.",
    )
    iterations: int = setting(
        None,
        "The number of iterations of each attack. Default: each attack's own number.",
        within=Range(1, MAX_ITERATIONS),
    )
    step: float | None = same_as(
        PGDSettings,
        "step",
        help="The step size of pgd, pgd-sign and bpda-eot, and the base step size of auto and staged. Default: a "
        "quarter of the budget.",
    )
    eot: int | None = setting(
        None,
        "The number of EOT samples: the noise samples of the defence that each gradient is averaged over. "
        "Default: each attack's own number.",
        within=Range(1, MAX_DRAWS),
    )
    surrogate: int = setting(
        5,
        "For the surrogate gradient mode: how many times longer the surrogate's steps are than the real chain's.",
        within=Range(1, 1000),
    )
    last_draw: bool = setting(
        False,
        "Make Auto-PGD judge its loss and success on the last EOT sample, as AutoAttack does, instead of on the mean "
        "over all EOT samples.",
    )
    target: int | None = setting(
        None, "Run targeted attacks toward the class with this number. Default: untargeted attacks.", within=Range(0)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is None:
            self.budget = (standard_budget(self.norm),)
        _check_scale(self.norm, self.budget, self.step)
