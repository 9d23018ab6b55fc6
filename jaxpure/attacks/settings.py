"""How images are attacked."""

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

    norm: str = setting("linf", "The attack's norm.", choices=USUAL_NORMS)
    budget: float = setting(8 / 255, "The attack's radius on the 0 to 1 scale.", within=Range(0))
    iterations: int = setting(20, "The attack's steps.", within=Range(0))
    step: float | None = setting(None, "The step of PGD and BPDA. Default: a quarter of the budget.", within=Range(0))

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
        help="The attack's radii, as 4/255,8/255. Default: 8/255, 0.5 under l2, 12 under l1, and otherwise 0.05.",
    )
    iterations: int = setting(None, "The attack's steps. Default: each attack's own.", within=Range(1, MAX_ITERATIONS))
    step: float | None = same_as(PGDSettings, "step")
    eot: int | None = setting(
        None, "Draws of the purifier's noise in each gradient. Default: each attack's own.", within=Range(1, MAX_DRAWS)
    )
    surrogate: int = setting(5, "How many times longer the surrogate's steps are.", within=Range(1, 1000))
    last_draw: bool = setting(False, "APGD takes loss and success from one draw, as AutoAttack does.")
    target: int | None = setting(None, "A class to aim at. Default: any wrong one.", within=Range(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is None:
            self.budget = (standard_budget(self.norm),)
        _check_scale(self.norm, self.budget, self.step)
