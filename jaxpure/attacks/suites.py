"""Attacks by name: each is a list of searches, run in turn on the images that still stand."""

import dataclasses
from typing import NamedTuple

from jaxpure.attacks.apgd import APGD
from jaxpure.attacks.ball import NORMS, Ball, check_attack
from jaxpure.attacks.bpda_eot import BPDAEOT
from jaxpure.attacks.defence import Draws
from jaxpure.attacks.fab import FAB
from jaxpure.attacks.losses import LOSSES
from jaxpure.attacks.pgd_eot import PGD
from jaxpure.attacks.search import Search
from jaxpure.attacks.square import Square
from jaxpure.errors import choose
from jaxpure.settings import require

MAX_ITERATIONS, MAX_DRAWS = 1_000_000, 10_000
_MOST_TARGETS, _QUERIES_PER_ITERATION, _CHECKS = 9, 50, 10


class Attack(NamedTuple):
    """A named attack's searches and defaults. Unless it `selects`, its one candidate is the result."""

    summary: str
    members: tuple[str, ...]
    iterations: int = 100
    eot: int = 20
    selects: bool = True


ATTACKS = {
    "pgd": Attack("PGD on the cross-entropy, with EOT", ("pgd",), 200, selects=False),
    "pgd-sign": Attack("The same, stepping by the gradient's sign under L2 too", ("pgd-sign",), 200, selects=False),
    "bpda-eot": Attack("BPDA on the mean logits, with verification", ("bpda-eot",), 50, 15, selects=False),
    "apgd-ce": Attack("Auto-PGD on the cross-entropy", ("apgd-ce",)),
    "apgd-dlr": Attack("Auto-PGD on the difference-of-logits ratio", ("apgd-dlr",)),
    "apgd-t": Attack("Auto-PGD toward up to nine classes", ("apgd-t",)),
    "fab-t": Attack("The boundary attack toward up to nine classes", ("fab-t",), eot=1),
    "square": Attack("Black-box random search", ("square",), 5000, 1),
    "autoattack": Attack("apgd-ce, apgd-t, fab-t and square", ("apgd-ce", "apgd-t", "fab-t", "square"), eot=1),
    "autoattack-rand": Attack("apgd-ce and apgd-dlr with EOT, for random defences", ("apgd-ce", "apgd-dlr")),
    "diffattack": Attack("The same two, with a loss on the chain's states", ("diffattack-ce", "diffattack-dlr")),
}


@dataclasses.dataclass
class Protocol:
    """How images are attacked and scored. `iterations` and `eot` default to each attack's own."""

    norm: str = "linf"
    budget: float | None = None
    iterations: int | None = None
    step: float | None = None
    eot: int | None = None
    draws: int = 10
    surrogate: int = 5
    last_draw: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self.norm = choose("norm", self.norm, NORMS)
        if self.budget is None:
            self.budget = 8 / 255 if self.norm == "linf" else 0.5
        check_attack(self.norm, self.budget, self.iterations or 0, self.step)
        limits = {"iterations": MAX_ITERATIONS, "eot": MAX_DRAWS, "draws": MAX_DRAWS, "surrogate": 1000}
        for key, most in limits.items():
            value = getattr(self, key)
            require(value is None or 1 <= value <= most, key, value, f"from 1 to {most:,}")
        require(0 <= self.seed < 2**31, "seed", self.seed, "from 0 to 2³¹ - 1")

    @property
    def ball(self) -> Ball:
        """The threat model."""
        return Ball(float(self.budget or 0), self.norm)


class Member(NamedTuple):
    """One search of an attack. Its target is the wrong class of that `rank` at the clean image, from 0."""

    name: str
    search: Search
    rank: int = 0


def members(
    attack: str, protocol: Protocol, classes: int, batch: int, *, random: bool, transfers: bool
) -> list[Member]:
    """The searches of a named attack, on a defence that is `random` or not.

    If the result `transfers` to another defence than the one attacked, a misclassified image is not finished.
    """
    entry, ball = ATTACKS[attack], protocol.ball
    iterations = protocol.iterations or entry.iterations
    draws = Draws.within((protocol.eot or entry.eot) if random else 1, batch)
    common = (ball, iterations, draws, not (random or transfers))
    size = ball.budget / 4 if protocol.step is None else float(protocol.step)

    def search(name: str) -> Search:
        if name in ("pgd", "pgd-sign"):
            return PGD(*common, size, name == "pgd-sign")
        if name == "bpda-eot":
            return BPDAEOT(*common, size, classes, _CHECKS if random else 0)
        if name == "fab-t":
            return FAB(*common)
        if name == "square":
            return Square(ball, iterations * (1 if attack == "square" else _QUERIES_PER_ITERATION), *common[2:])
        family, loss = name.split("-")
        return APGD(
            *common, LOSSES.index("targeted" if loss == "t" else loss), family == "diffattack", protocol.last_draw
        )

    targets = min(_MOST_TARGETS, classes - 1)
    return [
        Member(name, search(name), rank)
        for name in entry.members
        for rank in range(targets if name.endswith("-t") else 1)
    ]
