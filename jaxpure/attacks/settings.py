"""How images are attacked."""

import dataclasses

from jaxpure.errors import InputError
from jaxpure.settings import Range, Settings, same_as, setting

MAX_ITERATIONS, MAX_DRAWS = 1_000_000, 10_000


@dataclasses.dataclass(kw_only=True)
class PGDSettings(Settings):
    """PGD on the classifier alone."""

    norm: str = setting("linf", "The attack's norm.", choices=("linf", "l2"))
    budget: float = setting(8 / 255, "The attack's radius on the 0 to 1 scale.", within=Range(0))
    iterations: int = setting(20, "The attack's steps.", within=Range(0))
    step: float | None = setting(None, "The step of PGD and BPDA. Default: a quarter of the budget.", within=Range(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, size in (("budget", self.budget), ("step", self.step)):
            if self.norm == "linf" and size and size >= 1:
                raise InputError(
                    f"An L∞ {name} of {size:g} spans the whole pixel range [0, 1]. Did you mean {size:g}/255?"
                )

    @property
    def step_size(self) -> float:
        """`step`, or its default."""
        return self.budget / 4 if self.step is None else self.step


@dataclasses.dataclass(kw_only=True)
class AttackSettings(PGDSettings):
    """Any attack on a purifier before a classifier."""

    budget: float = same_as(
        PGDSettings, "budget", default=None, help="The attack's radius. Default: 8/255, or 0.5 under l2."
    )
    iterations: int = setting(None, "The attack's steps. Default: each attack's own.", within=Range(1, MAX_ITERATIONS))
    eot: int | None = setting(
        None, "Draws of the purifier's noise in each gradient. Default: each attack's own.", within=Range(1, MAX_DRAWS)
    )
    surrogate: int = setting(5, "How many times longer the surrogate's steps are.", within=Range(1, 1000))
    last_draw: bool = setting(False, "APGD takes loss and success from one draw, as AutoAttack does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is None:
            self.budget = PGDSettings.budget if self.norm == "linf" else 0.5
