"""What runs for one combination of purifier, attack and gradient mode."""

import dataclasses
import functools

import jax

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.catalogue import Attack, Stage
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import FROM_A_FILE, mode_named
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.scoring import Scorer
from jaxpure.evaluation.selection import Selector
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.protocols import HasStrided
from jaxpure.purifiers.baselines import Identity
from jaxpure.sharding import padded_count

_GRADIENTS_PER_DRAW, _MOST_RELAY_DRAWS, _CONFIRMATIONS = 10, 25, 3


@dataclasses.dataclass(frozen=True)
class AttackPlan:
    """`defence` is the real one, and `random` says whether it draws noise. `batch` is per device.

    `smaller` is the same plan at the next smaller budget, if there is one.
    """

    combination: Combination
    attack: Attack
    defence: Defence
    random: bool
    classes: int
    options: EvaluationOptions
    batch: int
    smaller: "AttackPlan | None" = None

    @property
    def adaptive(self) -> bool:
        """Whether the gradient mode runs the purifier."""
        return mode_named(self.combination.gradient).adaptive

    @property
    def attacked_as(self) -> Combination:
        """The combination whose attacked images it scores.

        Without a purifier all gradient modes are one, and an attack on the classifier alone serves every purifier.
        """
        if isinstance(self.defence.purify, Identity) and self.combination.gradient != FROM_A_FILE:
            return self.combination._replace(gradient="exact")
        return self.combination if self.adaptive else self.combination._replace(purifier="any")

    @functools.cached_property
    def view(self) -> Defence:
        """The defence as the attacker sees it."""
        return mode_named(self.attacked_as.gradient).view(self.defence.purify, self.defence.classify, self.options)

    def view_in(self, stage: Stage) -> Defence:
        """The same, unless the stage has a view of its own."""
        return stage.view(self.defence.purify, self.defence.classify, self.options) if stage.view else self.view

    @property
    def transfers(self) -> bool:
        """Whether the attacked images are scored on another defence than the one that they were made for."""
        return not mode_named(self.attacked_as.gradient).adaptive

    @property
    def ball(self) -> Ball:
        """Where attacked images may lie."""
        return Ball(self.combination.budget, self.options.norm)

    @property
    def iterations(self) -> int:
        """Those asked for, or the attack's own."""
        return self.options.iterations or self.attack.iterations

    @property
    def eot(self) -> int:
        """The draws in each gradient of the last stage. A relay's first, cheap stage takes more."""
        return self.stages[-1].search.draws.count

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The attack's searches, in order."""
        transfers, budget = self.transfers, self.combination.budget
        random, chain = self.random and not transfers, isinstance(self.defence.purify, HasStrided)
        return self.attack.stages(
            self.options, self.classes, self.batch, random=random, transfers=transfers, chain=chain, budget=budget
        )

    @property
    def draws(self) -> int:
        """The purifications that each image is scored on."""
        return self.options.draws if self.random else 1

    def _scorer(self, defence: Defence, draws: int, images: int) -> Scorer:
        return Scorer(defence, self.combination.seed, draws, min(self.batch * jax.local_device_count(), images * draws))

    def scorer(self, images: int) -> Scorer:
        """What scores so many images."""
        return self._scorer(self.defence, self.draws, images)

    @property
    def rates_sparingly(self) -> bool:
        """Whether candidates get few draws and the clean images none, as in a relay on a random defence."""
        return self.attack.relay and self.random

    def selector(self, images: int, *, last_stage: bool = False) -> Selector:
        """What chooses among their candidates: the real defence, unless it is not adaptive."""
        if self.rates_sparingly:
            # A fixed number of draws would cost a short attack more than its stages save. So would confirming a fall
            # that spares no further stage.
            draws = min(max(self.iterations * self.eot // _GRADIENTS_PER_DRAW, 1), _MOST_RELAY_DRAWS)
            scorer = dataclasses.replace(self._scorer(self.defence, draws, images), narrows=True)
            return Selector(scorer, self.options.target, 0 if last_stage else _CONFIRMATIONS)
        return Selector(
            self.scorer(images) if self.adaptive else self._scorer(self.view, 1, images), self.options.target
        )

    def widest(self, stage: Stage, images: int) -> int:
        """Of so many images, the most whose draws fit a batch."""
        per_device = max(1, self.batch // stage.search.draws.group)
        return padded_count(min(per_device * jax.local_device_count(), images))
