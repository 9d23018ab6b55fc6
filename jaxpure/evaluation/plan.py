"""What runs for one combination of purifier, attack and gradient mode."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpure.attacks.catalogue import Attack, Order, Stage
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import View, mode_named
from jaxpure.attacks.settings import MAX_DRAWS, AttackSettings
from jaxpure.devices.memory import activation_bytes, total_bytes
from jaxpure.devices.sharding import padded_count
from jaxpure.devices.stored_programs import remembered
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.cost import calls_or_passes, iteration_calls
from jaxpure.evaluation.procedures.base import Procedure
from jaxpure.evaluation.procedures.in_turn import LastIterate, Restarts, UnratedRestarts, WarmStarts
from jaxpure.evaluation.procedures.lineup import Lineup
from jaxpure.evaluation.procedures.outside import FromFile, UserFunction
from jaxpure.evaluation.procedures.race import Race
from jaxpure.evaluation.procedures.staged_first import StagedFirst
from jaxpure.evaluation.scoring import Scorer
from jaxpure.evaluation.selection import CONFIRMATIONS, SELECTION_DRAWS, Selector
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.evaluation.trials import TriedDefence
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.counting import CountedModule
from jaxpure.threats.base import ThreatModel

KEPT_SHARE = 0.5
"""The share of a device's memory that kept activations may fill."""

_PROCEDURES: dict[Order, type[Procedure]] = {
    Order.LAST_ITERATE: LastIterate,
    Order.RESTARTS: Restarts,
    Order.UNRATED_RESTARTS: UnratedRestarts,
    Order.WARM_STARTS: WarmStarts,
    Order.RACE: Race,
    Order.FUNCTION: UserFunction,
    Order.FILE: FromFile,
}


@dataclasses.dataclass(frozen=True)
class AttackPlan:
    """One combination's attack. `batch` is per device, and `smaller` is the plan at the next smaller budget, if any."""

    combination: Combination
    attack: Attack
    tried: TriedDefence
    classes: int
    options: EvaluationOptions
    batch: int
    smaller: "AttackPlan | None" = None
    begun_as_race: Callable[[], bool] = lambda: False
    """A function that says whether the folder holds a race of this attack, which then resumes however short it is."""
    _views: dict[tuple[View | None, int], Defence] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _kept: dict[tuple[Any, int], float] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def defence(self) -> Defence:
        """The real defence."""
        return self.tried.defence

    @property
    def attacked_defence(self) -> Defence:
        """The real defence, with the outputs that the attack works on. The auto attack needs logits."""
        return self.tried.with_logits if self.attack.order is Order.RACE else self.defence

    @property
    def random(self) -> bool:
        """Whether the real defence is random. Under known noise it is one fixed function for each image."""
        return self.is_random_for(sees_purifier=True)

    def is_random_for(self, *, sees_purifier: bool) -> bool:
        """Whether the attacked model is random: the whole defence, or its classifier alone."""
        return self.tried.has_noise(sees_purifier=sees_purifier) and not self.options.known_noise

    @property
    def adaptive(self) -> bool:
        """Whether the gradient mode runs the purifier."""
        return mode_named(self.combination.gradient).adaptive

    @property
    def attacked_as(self) -> Combination:
        """The combination whose attacked images this plan scores."""
        return self.combination.attacked_as(self.defence.purify)

    @property
    def transfers(self) -> bool:
        """Whether the attacked images are scored on another defence than the one that they were made for."""
        return not mode_named(self.attacked_as.gradient).adaptive

    @functools.cached_property
    def threat(self) -> ThreatModel:
        """What the attack may do to an image."""
        return self.options.threat_model(self.combination.budget)

    @functools.cached_property
    def lineup(self) -> Lineup:
        """The gradients and rounds that the auto attack may run."""
        return Lineup(self)

    @functools.cached_property
    def procedure(self) -> Procedure:
        """The procedure that runs the attack's stages."""
        if self.attack.order is Order.RACE and self.lineup.is_too_short_to_race and not self.begun_as_race():
            return StagedFirst(self)
        return _PROCEDURES[self.attack.order](self)

    @property
    def stages(self) -> list[Stage]:
        """The attack's searches, in order."""
        return self.procedure.stages

    @property
    def iterations(self) -> int:
        """The iterations that were asked for, or the attack's own."""
        return self.options.iterations or self.attack.iterations

    @property
    def eot(self) -> int:
        """The EOT samples in each gradient. A first, cheap stage may use more."""
        return self.procedure.eot

    def seen_through(self, view: View | None, eot: int, defence: Defence | None = None) -> Defence:
        """The defence as a search with this many EOT samples sees it, by default under the plan's gradient mode."""
        view, defence = view or mode_named(self.attacked_as.gradient).view, defence or self.attacked_defence
        settings = AttackSettings(
            norm=self.threat.norm,
            budget=(self.threat.budget,),
            eot=min(eot, MAX_DRAWS),
            surrogate=self.options.surrogate,
        )
        seen = view(defence.purify, defence.classify, settings)
        has_noise = self.tried.has_noise(sees_purifier=not isinstance(seen.purify, Identity))
        return dataclasses.replace(seen, members=defence.members if has_noise else 1)

    @functools.cached_property
    def view(self) -> Defence:
        """The defence as the attacker sees it."""
        return self.seen_through(None, self.eot)

    def view_in(self, stage: Stage) -> Defence:
        """The defence as a stage sees it. Its calls are those of a gradient that recomputes, on any device."""
        if (kind := (stage.view, stage.search.draws.count)) not in self._views:
            self._views[kind] = self.seen_through(*kind)
        return self._views[kind]

    def calls_per_iteration(self, stage: Stage) -> float:
        """The purifier's nominal calls in one iteration of the stage on one image. Caps on calls count these."""
        return iteration_calls(self.view_in(stage), stage.search, calls_or_passes)

    def kept_per_state(self, stage: Stage, images: int, view: Defence | None = None) -> float:
        """The bytes that the stage's gradient keeps per state in a search on this many images, or 0 if it recomputes.

        The gradient keeps its activations if they fit the memory that batch sizes allow per state, times the purifier's
        `room_to_keep` if it has one. The batch is reduced to fit the device, so the device's memory matters here only
        if a single state would not fit.
        """
        view = view or self.view_in(stage)
        if not stage.search.gradient_passes:
            return 0
        # At the search's own width, most of the trace is reused when the search is compiled.
        states = self.widest(stage, images) // jax.local_device_count() * stage.search.draws.group
        if (key := (jax.tree.structure(view), states)) not in self._kept:
            shape = (states, *self.tried.image_shape)
            needed = remembered(("bytes to keep", shape), (view,), lambda: view.bytes_to_keep(shape)) / states
            room = activation_bytes((1, *self.tried.image_shape)) * getattr(view.purify, "room_to_keep", 1)
            fits = needed <= min(room, KEPT_SHARE * total_bytes())
            self._kept[key] = needed if fits else 0
        return self._kept[key]

    def as_run(self, stage: Stage, images: int, view: Defence | None = None) -> Defence:
        """The stage's view as it runs on this many images. Its calls are reported, but must never decide anything."""
        view = view or self.view_in(stage)
        always_keeps = isinstance(view.purify, CountedModule) and view.purify.always_keeps
        keeps = always_keeps or self.kept_per_state(stage, images, view)
        return dataclasses.replace(view, keeps=True) if keeps else view

    @property
    def draws(self) -> int:
        """The number of noise samples that each image is scored on."""
        return self.options.draws if self.random else 1

    def scorer(self, images: int, draws: int | None = None, defence: Defence | None = None) -> Scorer:
        """A scorer for this many images, by default on the real defence and with the scoring's count of samples."""
        draws = draws or self.draws
        width = min(self.batch * jax.local_device_count(), images * draws)
        return Scorer(
            defence or self.defence, self.combination.seed, draws, width, known_noise=self.options.known_noise
        )

    def selector(self, images: int, draws: int = SELECTION_DRAWS, confirmations: int = CONFIRMATIONS) -> Selector:
        """A selector for this many images on the real defence. A deterministic defence needs only one sample."""
        scorer = self.scorer(images, draws if self.random else 1, self.attacked_defence)
        return Selector(dataclasses.replace(scorer, narrows=True), self.options.target, confirmations * self.random)

    def widest(self, stage: Stage, images: int) -> int:
        """The largest number of images, up to `images`, whose EOT samples fit a batch."""
        per_device = max(1, self.batch // stage.search.draws.group)
        return padded_count(min(per_device * jax.local_device_count(), images))
