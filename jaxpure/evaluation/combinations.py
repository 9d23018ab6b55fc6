"""Which attacks, gradient modes and budgets apply to which purifiers."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.ball import Ball
from jaxpure.attacks.catalogue import ATTACKS, OUTSIDE, Attack, Order
from jaxpure.attacks.gradients import FROM_A_FILE, GRADIENTS, RACED, mode_named
from jaxpure.attacks.stored import with_room_for_bytes
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError, choose, choose_each
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.inputs.user_functions import is_import_path
from jaxpure.protocols import HasDeviation, Purify
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.catalogue import split_name

_log = logging.getLogger("jaxpure")


class Combination(NamedTuple):
    """What makes one row of the result."""

    purifier: str
    attack: str
    gradient: str
    budget: float
    seed: int

    def attacked_as(self, purify: Purify) -> "Combination":
        """The combination whose attacked images it scores.

        Without a purifier, the modes that differ only in how they treat one are all `exact`. An attack on the
        classifier alone serves every purifier.
        """
        if isinstance(purify, Identity) and self.gradient not in (FROM_A_FILE, RACED, "straight-through"):
            return self._replace(gradient="exact")
        return self if mode_named(self.gradient).adaptive else self._replace(purifier="any")

    def is_implied(self, implied: Mapping[str, Any]) -> bool:
        """Whether its budget and seed are those that a run folder leaves out of names."""
        return implied == {"budget": self.budget, "seed": self.seed}

    def measurement(self, implied: Mapping[str, Any]) -> str:
        """The name under which chunks record it."""
        return "/".join(map(str, self[:3] if self.is_implied(implied) else self))


def attack_label(attack: str, gradient: str) -> str:
    """As "pgd (bpda)". The auto attack chooses its own gradients, so its label names none."""
    return attack if gradient == RACED else f"{attack} ({gradient})"


def open_attacks(options: EvaluationOptions, data: Dataset) -> dict[str, Attack]:
    """By name: ours, the user's functions, and the files of attacked images."""
    attacks = {
        name: ATTACKS[name] if name in ATTACKS else OUTSIDE._replace(outside=UserAttack.open(name, options.target))
        for name in attack_names(options.attack)
    }
    for source in options.attacked or ():
        if source in ATTACKS:
            raise InputError(f"{source} is the name of an attack. For a folder of that name, write ./{source}.")
        attacks[source] = OUTSIDE._replace(
            order=Order.FILE, outside=AttackedFile.open(source, data), gradient=FROM_A_FILE
        )
    return attacks


def attack_names(texts: Sequence[str]) -> tuple[str, ...]:
    """Ours as they are spelt in `ATTACKS`, and the user's own as they were given. Each once."""
    names = (text if is_import_path(split_name(text)[0]) else choose("attack", text, ATTACKS) for text in texts)
    return tuple(dict.fromkeys(names))


def _obstacle(combination: Combination, attack: Attack, purify: Purify) -> str | None:
    name, gradient, mode = combination.purifier, combination.gradient, mode_named(combination.gradient)
    if attack.needs_deviation and not (isinstance(purify, HasDeviation) and mode.keeps_states):
        needs = "a diffusion chain and the exact or surrogate gradient"
        return f"{combination.attack} needs {needs}, not {name} with {gradient}."
    if mode.needs and not isinstance(purify, (mode.needs, Identity)):
        return f"The {gradient} gradient needs a diffusion chain, which {name} has not. The exact one needs none."
    return None


def _budgets_for(attack: Attack, options: EvaluationOptions, data: Dataset) -> tuple[float, ...]:
    """A file is left out at the budgets that it exceeds, and refused if that is all of them."""
    if not isinstance(attack.outside, AttackedFile):
        return options.budget
    balls = {budget: Ball(budget, options.norm) for budget in options.budget}
    if options.quantize:
        balls = {budget: with_room_for_bytes(ball, data.image_shape) for budget, ball in balls.items()}
    obstacles = {budget: attack.outside.why_not_within(ball, data) for budget, ball in balls.items()}
    if cause := obstacles[max(obstacles)]:
        raise InputError(cause)
    for obstacle in filter(None, obstacles.values()):
        _log.warning("Left out: %s", obstacle)
    return tuple(budget for budget, obstacle in obstacles.items() if not obstacle)


def applicable(
    purifiers: Mapping[str, Purify], attacks: Mapping[str, Attack], options: EvaluationOptions, data: Dataset
) -> list[Combination]:
    """Every combination that makes sense, budgets last and rising. The others are left out with a message."""
    budgets = {name: _budgets_for(attack, options, data) for name, attack in attacks.items()}
    asked = itertools.product(purifiers, options.seed, attacks, choose_each("gradient", options.gradient, GRADIENTS))
    obstacles = {}
    for name, seed, attack, gradient in asked:
        for budget in budgets[attack]:
            combination = Combination(name, attack, attacks[attack].gradient or gradient, budget, seed)
            obstacles[combination] = _obstacle(combination, attacks[attack], purifiers[name])
    if all(obstacles.values()):
        raise InputError(next(iter(obstacles.values()), "Give at least one purifier, attack and gradient mode."))
    for obstacle in dict.fromkeys(filter(None, obstacles.values())):
        _log.warning("Left out: %s", obstacle)
    return [combination for combination, obstacle in obstacles.items() if obstacle is None]
