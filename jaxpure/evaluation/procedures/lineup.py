"""What the auto attack may run on one defence: its gradients, its rounds, and the cap on an image's calls."""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpure.attacks.ascent import MarginAscent
from jaxpure.attacks.catalogue import ATTACKS, Stage
from jaxpure.attacks.defence import Draws
from jaxpure.attacks.gradients import GRADIENTS, View, gives_real_outputs
from jaxpure.attacks.settings import step_within
from jaxpure.attacks.square import Square
from jaxpure.evaluation.cost import calls_or_passes, forward_calls, gradient_calls
from jaxpure.evaluation.selection import CONFIRMATIONS, SELECTION_DRAWS, draws_in_proportion
from jaxpure.protocols import HasOneStep

if TYPE_CHECKING:
    from jaxpure.evaluation.plan import AttackPlan

_ROUND_ITERATIONS, _MOST_ROUNDS = 10, 50
_RACE_EOT = _BLACK_BOX_EOT = 4
_SHORT_SEARCH, _LONG_SEARCH = 3, 25
"""The black-box search's purifications per iteration of the attack, if a gradient has worked and if none has."""
_FEWEST_DRAWS = 2
_RATINGS_SHARE = 0.2
"""The most that the selection samples of all an image's rounds may cost together, as a share of its cap."""
_FEWEST_TO_RACE = 8
"""On a chain, fewer noise samples do not show that a round has failed. One margin can rise while the mean decreases."""
_BRIEF = 0.1
_NOISY_MOMENTUM, _MOMENTUM = 0.9, 0.5


def margin_ascent(
    plan: "AttackPlan", iterations: int, eot: int, gradient: str, *, stop_early: bool = False
) -> MarginAscent:
    """Build the search of one round, under the named gradient mode. `stop_early` applies only without noise."""
    random = plan.is_random_for(sees_purifier=gradient != "classifier")
    return MarginAscent(
        threat=plan.threat,
        step_size=step_within(plan.threat.budget, plan.options.step),
        iterations=iterations,
        classes=plan.classes,
        draws=Draws.within(eot if random else 1, plan.batch),
        random=random,
        stop_early=stop_early and not random,
        targeted=plan.options.target is not None,
        momentum=_NOISY_MOMENTUM if random or gradient == "spsa" else _MOMENTUM,
    )


def black_box_search(plan: "AttackPlan", purifications: float) -> Square:
    """Build a Square search on a few fixed noise samples, with as many queries as `purifications` allows."""
    draws = min(plan.options.eot or _BLACK_BOX_EOT, _BLACK_BOX_EOT) if plan.random else 1
    return Square(
        threat=plan.threat,
        step_size=0.0,
        iterations=max(1, int(purifications // draws)),
        classes=plan.classes,
        draws=Draws.within(draws, plan.batch),
        random=plan.random,
        targeted=plan.options.target is not None,
        fixed_noise=True,
    )


class Contender(NamedTuple):
    """A gradient mode that the auto attack may use for a round."""

    name: str
    view: View
    eot: int
    share: int = 0
    """The iterations that the staged attack would give this gradient, on a chain."""


class Lineup:
    """The gradients (contenders), rounds and cap on calls of the auto attack on one defence.

    Round 0 is the race. Each later round has a stage for every contender, and each image runs one of those stages.

    On a diffusion chain, the first contenders are the staged attack's gradients, from the cheapest to the exact one.
    They are called the `ladder`, and each of them a rung. Only the first rung is raced, and the others follow it.
    """

    def __init__(self, plan: "AttackPlan") -> None:
        self._plan, self.cap_eot = plan, plan.options.eot or plan.attack.eot
        names = plan.tried.distinct_gradients
        is_chain = isinstance(plan.defence.purify, HasOneStep) and "exact" in names
        self.ladder: list[Contender] = self._ladder() if is_chain else []
        others = [name for name in names if name not in [rung.name for rung in self.ladder]]
        self.contenders = [*self.ladder, *(Contender(name, GRADIENTS[name].view, self.cap_eot) for name in others)]
        self.names = [contender.name for contender in self.contenders]

        longest = max(_ROUND_ITERATIONS, plan.iterations // _MOST_ROUNDS)
        shares = [rung.share for rung in self.ladder] or [plan.iterations]
        parts = (part for share in shares for part in np.array_split(range(share), math.ceil(share / longest)))
        self.round_iterations = [len(part) for part in parts]

    def _ladder(self) -> list[Contender]:
        """List the staged attack's gradients. A short chain has no strided rung, which would be the exact gradient."""
        exact, staged = GRADIENTS["exact"].view, ATTACKS["staged"].suited_to(self._plan.defence.purify)
        rungs = [
            Contender(component.name, component.view or exact, self.cap_eot * component.eot_factor, iterations)
            for component, iterations in staged.with_iterations(self._plan.iterations)
        ]
        calls = {rung.name: gradient_calls(self._plan.seen_through(rung.view, 1), calls_or_passes) for rung in rungs}
        if "strided" in calls and calls["strided"] == calls["exact"]:
            *cheaper, strided, last = rungs
            return [*cheaper, last._replace(share=strided.share + last.share)]
        return rungs

    def _stage(self, contender: Contender, round: int, iterations: int, eot: int) -> Stage:
        search = margin_ascent(
            self._plan, iterations, eot, contender.name, stop_early=gives_real_outputs(contender.view)
        )
        return Stage(contender.name, search, round, contender.view)

    def calls_of(self, stage: Stage) -> float:
        """The purifier's calls in the whole stage, for one image."""
        return stage.search.step_count * self._plan.calls_per_iteration(stage)

    @functools.cached_property
    def _iteration_calls(self) -> list[float]:
        return [self.calls_of(self._stage(contender, 1, 1, contender.eot)) for contender in self.contenders]

    @functools.cached_property
    def cap(self) -> float:
        """The purifier's calls that an image may use: the staged attack's on a chain, and otherwise exact PGD's."""
        if self._plan.tried.is_cheap:
            return math.inf
        if self.ladder:
            return self._reserved_for(0)
        return self._plan.iterations * self.cap_eot * gradient_calls(self._plan.defence, calls_or_passes)

    def _reserved_for(self, first_rung: int) -> float:
        """The staged attack's calls from that rung on."""
        return sum(
            self.ladder[rung].share * self._iteration_calls[rung] for rung in range(first_rung, len(self.ladder))
        )

    def calls(self, contender: int, round: int) -> float:
        """The purifier's calls in one round of a contender."""
        return self.round_iterations[round] * self._iteration_calls[contender]

    def fits(self, contender: int, round: int, calls_so_far: float, *, reserving: bool = True) -> bool:
        """Whether most of that round is within the cap. A rung, and `spsa`, must leave the later rungs their share."""
        later_rungs = contender + 1 if self.names[contender] != "spsa" else max(len(self.ladder) - 1, 0)
        reserve = self._reserved_for(later_rungs) if reserving else 0
        return calls_so_far + self.calls(contender, round) / 2 + reserve <= self.cap

    @functools.cached_property
    def _purification_calls(self) -> float:
        return max(forward_calls(self._plan.defence, calls_or_passes), 1)

    @property
    def _proportional_draws(self) -> int:
        return draws_in_proportion(self._plan.iterations * self.cap_eot, _FEWEST_DRAWS, SELECTION_DRAWS)

    @functools.cached_property
    def rating_draws(self) -> int:
        """Selection samples per candidate. On an expensive purifier, a fixed number would dominate a short attack."""
        if self._plan.tried.is_cheap or not self._plan.random:
            return SELECTION_DRAWS
        affordable = _RATINGS_SHARE * self.cap / (1 + len(self.round_iterations)) / self._purification_calls
        return max(1, min(self._proportional_draws, round(affordable))) if self.ladder else self._proportional_draws

    @property
    def is_too_short_to_race(self) -> bool:
        """Whether the defence is a random chain with too few selection samples to overrule the staged gradients."""
        return bool(self.ladder) and self._plan.random and self.rating_draws < _FEWEST_TO_RACE

    def confirmations_after(self, round: int) -> int:
        """The further sets of samples that confirm an image as broken in that round, or 0 if they save no work."""
        if not (self.ladder and self._plan.random):
            return CONFIRMATIONS * (round + 1 < len(self.round_iterations) + self._plan.tried.is_cheap)
        # Fewer selection samples must not weaken this test, since each image that it stops wrongly adds accuracy.
        sets = math.ceil((1 + CONFIRMATIONS) * self._proportional_draws / self.rating_draws) - 1
        by_iteration = np.repeat(self._iteration_calls[: len(self.ladder)], [rung.share for rung in self.ladder])
        spared = by_iteration[sum(self.round_iterations[: round + 1]) :].sum()
        return sets if sets * self.rating_draws * self._purification_calls < spared else 0

    def always_races(self, stage: Stage) -> bool:
        """Whether every image races the stage. On a chain, an expensive one is raced only if the first rung fails."""
        if not self.ladder or stage.name not in ("bpda", "classifier"):
            return True
        rating = self.rating_draws * self._purification_calls
        return self.calls_of(stage) + rating <= _BRIEF * self.cap

    def _race(self) -> list[Stage]:
        """List the race's stages. A contender that runs a whole chain gets at most a tenth of the iterations."""
        stages, iterations = [], self.round_iterations[0]
        for contender in self.contenders:
            if contender in self.ladder[:1]:
                stages.append(self._stage(contender, 0, iterations, contender.eot))
            elif contender not in self.ladder and (contender.name != "spsa" or self._plan.tried.is_cheap):
                is_brief = self.ladder and contender.name != "classifier"
                own = min(iterations, max(1, int(_BRIEF * self._plan.iterations))) if is_brief else iterations
                stages.append(self._stage(contender, 0, own, min(self.cap_eot, _RACE_EOT)))
        return stages

    def _black_box(self) -> list[Stage]:
        """List the black-box searches: a short one on a cheap purifier only, and a long one of up to half the cap."""
        plan, after_rounds = self._plan, len(self.round_iterations)
        affordable = self.cap / 2 / self._purification_calls
        lengths = [_SHORT_SEARCH * plan.iterations] if plan.tried.is_cheap else []
        lengths.append(int(min(_LONG_SEARCH * plan.iterations, affordable)))
        return [Stage("square", black_box_search(plan, length), after_rounds) for length in lengths]

    def fallbacks(self) -> list[Stage]:
        """List a search for each gradient outside the ladder, and the black-box search. Each may use half the cap."""
        stages = []
        for contender, calls in zip(self.contenders, self._iteration_calls, strict=True):
            if contender not in self.ladder and contender.name != "spsa":
                iterations = min(self._plan.iterations, math.ceil(self.cap / 2 / max(calls, 1)))
                stages.append(self._stage(contender, 0, iterations, contender.eot))
        return [*stages, self._black_box()[-1]]

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The race, the later rounds and the black-box searches. A stage's `rank` is its round."""
        later = [
            self._stage(contender, round, iterations, contender.eot)
            for round, iterations in enumerate(self.round_iterations[1:], 1)
            for contender in self.contenders
        ]
        return [*self._race(), *later, *self._black_box()]
