"""Which attacks, gradient modes and budgets apply to which purifiers, and which attacks share a worst case."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.catalogue import Attack
from jaxpure.attacks.gradients import FROM_A_FILE, GRADIENTS, RACED, mode_named
from jaxpure.attacks.stored import with_room_for_bytes
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError, choose_each
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.protocols import HasAdjoint, HasDeviation, HasStrided, Purify
from jaxpure.purifiers.baselines import Identity

_log = logging.getLogger("jaxpure")

UNNAMED = "purifier"
"""The label of a purifier that was passed to `jaxpure.evaluate` without one."""


class Combination(NamedTuple):
    """The purifier, attack, gradient mode, budget and seed that identify one row of the result."""

    purifier: str
    attack: str
    gradient: str
    budget: float
    seed: int

    def attacked_as(self, purify: Purify) -> "Combination":
        """The combination whose attacked images this one scores.

        Without a purifier, the modes that differ only in how they treat one are all `exact`. An attack on the
        classifier alone is shared by all purifiers.
        """
        if isinstance(purify, Identity) and self.gradient not in (FROM_A_FILE, RACED, "straight-through"):
            return self._replace(gradient="exact")
        return self if mode_named(self.gradient).adaptive else self._replace(purifier="any")

    @property
    def measurement(self) -> str:
        """The name under which chunks record the combination."""
        return "/".join(map(str, self))


def attack_label(attack: str, gradient: str) -> str:
    """Label an attack, as in "pgd (bpda)". The auto attack chooses its own gradients, so its label names none."""
    return attack if gradient == RACED else f"{attack} ({gradient})"


def the_purifier(label: str, article: str = "the") -> str:
    """Refer to a purifier in a message, by its label if it was given one."""
    return f"{article} purifier" if label == UNNAMED else f"{article} purifier {label}"


def rated_name(measurement: str) -> str:
    """The name of the measurement that evaluates an attack's images on the worst case's selection samples."""
    return f"rated {measurement}"


def rivals_among(names: Iterable[str], combination: Combination) -> list[Combination]:
    """The other attacks on the same purifier at the same budget and seed, from the names of measurements."""
    rivals, own = [], combination.measurement
    start = f"{combination.purifier}/"
    end = own.removeprefix(f"{start}{combination.attack}/{combination.gradient}")
    for name in names:
        attack, _, gradient = name.removeprefix(start).removesuffix(end).rpartition("/")
        rival = combination._replace(attack=attack, gradient=gradient)
        if name != own and gradient in (*GRADIENTS, FROM_A_FILE, RACED) and rival.measurement == name:
            rivals.append(rival)
    return rivals


def _obstacle(combination: Combination, attack: Attack, purify: Purify) -> str | None:
    name, gradient, mode = the_purifier(combination.purifier), combination.gradient, mode_named(combination.gradient)
    if attack.needs_deviation and not (isinstance(purify, HasDeviation) and mode.keeps_states):
        needs = "a diffusion chain and the exact or surrogate gradient mode"
        return f"The attack {combination.attack} needs {needs}, but got {name} with the {gradient} gradient mode."
    if mode.needs and not isinstance(purify, (mode.needs, Identity)):
        if mode.needs is HasAdjoint and isinstance(purify, HasStrided):
            return (
                f"The {gradient} gradient mode cannot reverse the steps of {name}, because its guide "
                "keeps a carry between steps. Use the exact gradient mode."
            )
        return (
            f"The {gradient} gradient mode applies only to {mode.applies_to}, and not to {name}. Leave "
            "out --gradient, and the default attack, auto, finds a gradient that works."
        )
    return None


def refuse_if_none_applies(
    purifiers: Mapping[str, Purify], attacks: Mapping[str, Attack], gradients: Iterable[str]
) -> None:
    """Refuse an evaluation in which no attack and gradient mode applies to any of the purifiers."""
    obstacles = [
        _obstacle(Combination(name, label, attack.gradient or gradient, 0, 0), attack, purify)
        for (name, purify), (label, attack), gradient in itertools.product(
            purifiers.items(), attacks.items(), gradients
        )
    ]
    if all(obstacles):
        raise InputError(next(iter(obstacles), "Give at least one purifier, attack and gradient mode."))


def _budgets_for(attack: Attack, options: EvaluationOptions, data: Dataset) -> tuple[float, ...]:
    """The budgets at which the attack runs. A file is left out at those it exceeds, and refused if it exceeds all."""
    if not isinstance(attack.outside, AttackedFile):
        return options.budget
    threats = {budget: options.threat_model(budget) for budget in options.budget}
    if options.quantize:
        threats = {budget: with_room_for_bytes(threat, data.image_shape) for budget, threat in threats.items()}
    obstacles = {budget: attack.outside.why_not_within(threat, data) for budget, threat in threats.items()}
    if cause := obstacles[max(obstacles)]:
        raise InputError(cause)
    for obstacle in filter(None, obstacles.values()):
        _log.warning("Skipping a budget that the attacked images exceed. %s", obstacle)
    return tuple(budget for budget, obstacle in obstacles.items() if not obstacle)


def applicable(
    purifiers: Mapping[str, Purify], attacks: Mapping[str, Attack], options: EvaluationOptions, data: Dataset
) -> list[Combination]:
    """List the combinations that apply, each with its budgets in rising order. Skip the others with a warning."""
    budgets = {name: _budgets_for(attack, options, data) for name, attack in attacks.items()}
    gradients = choose_each("gradient", options.gradient, GRADIENTS)
    refuse_if_none_applies(purifiers, attacks, gradients)
    asked = itertools.product(purifiers, options.seed, attacks, gradients)
    obstacles = {}
    for name, seed, attack, gradient in asked:
        for budget in budgets[attack]:
            combination = Combination(name, attack, attacks[attack].gradient or gradient, budget, seed)
            obstacles[combination] = _obstacle(combination, attacks[attack], purifiers[name])
    for obstacle in dict.fromkeys(filter(None, obstacles.values())):
        _log.warning("Skipping a combination that does not apply. %s", obstacle)
    return [combination for combination, obstacle in obstacles.items() if obstacle is None]
