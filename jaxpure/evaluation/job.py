"""An evaluation as a resumable job. Each chunk attacks and then scores some images, at each budget in turn."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxpure.activity import doing
from jaxpure.attacks.catalogue import Order
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.probabilities import refuse_saturated
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.data.dataset import Dataset
from jaxpure.devices.sharding import replicated
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.call_cap import within_call_cap
from jaxpure.evaluation.combinations import Combination, applicable, attack_label, rated_name, rivals_among
from jaxpure.evaluation.cost import Bound, cosine_evaluations, forward_calls, scoring_work
from jaxpure.evaluation.forecast import has_room_to_keep, memory_needed, time_per_image
from jaxpure.evaluation.judge import Judge, clean_key
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.refusals import check_derivative, check_images, check_target
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.evaluation.trials import TriedDefence
from jaxpure.inputs.attacks import open_attacks
from jaxpure.inputs.opening import Inputs
from jaxpure.models.adapters import logits_all
from jaxpure.names import without_option
from jaxpure.protocols import Progress
from jaxpure.runs.job import ChunkResult, Done, Estimate, Job, stretches
from jaxpure.runs.records import joined

SECONDS_BETWEEN_SAVES = 30.0
_CHUNK_PIXELS = 256 * 32 * 32
_FEWEST_CHUNK_IMAGES = 16
_log = logging.getLogger("jaxpure")


class EvaluationChunk(NamedTuple):
    """One attack on the images at `rows`, with one plan for each budget, in rising order.

    `work` is an upper bound on the network calls, including those of the checks. `to_rate` has an entry for each plan
    whose purifier has other attacks (rivals). It lists the finished rivals whose images still have to be evaluated on
    the worst case's selection samples. `clean_scorings` counts the passes of clean images through the defence.
    """

    plans: Sequence[AttackPlan]
    measurements: Sequence[str]
    rows: range
    work: int
    to_rate: Mapping[Combination, Sequence[Combination]]
    clean_scorings: int = 0

    @property
    def plan(self) -> AttackPlan:
        """The first plan, which represents all of them wherever the budget does not matter."""
        return self.plans[0]


def _with_clean_scorings(chunks: list[EvaluationChunk]) -> Iterator[EvaluationChunk]:
    """Add the work of scoring the clean images to the first of the chunks that share those scores."""
    for _, (first, *others) in itertools.groupby(chunks, lambda chunk: clean_key(chunk.plan, chunk.rows)):
        scorings = len(first.rows) * first.plan.draws
        yield first._replace(work=first.work + scorings * scoring_work(first.plan), clean_scorings=scorings)
        yield from others


class EvaluationJob(Job[EvaluationChunk]):
    """Evaluates every purifier under every attack and gradient mode that applies to it, at every budget and seed.

    If `class_names` is given, even empty, the first few images are recorded for the report's figure.
    """

    def __init__(
        self, inputs: Inputs, options: EvaluationOptions, store: AttackFiles, class_names: Sequence[str] | None = None
    ) -> None:
        self.data = data = inputs.data
        self.options, self.store, self.classes = options, store, inputs.classes
        self.images, self.batch = len(data), inputs.batch
        self._logits = replicated(inputs.logits)
        self._purifiers = {label: replicated(purify) for label, purify in inputs.purifiers.items()}
        check_target(options.target, self.classes, data)
        check_images(options, data)
        if class_names is not None and len(class_names) != self.classes:
            class_names = [f"class {number}" for number in range(self.classes)]
        self._judge = Judge(data, options.seed[0], class_names)
        self.attacks = open_attacks(
            options.attack, options.attacked or (), data, options.target, options.threat_model()
        )
        combinations = applicable(self._purifiers, self.attacks, options, data)
        self._tried = {
            name: TriedDefence(Defence(purify, self._logits, members=options.ensemble), data)
            for name, purify in self._purifiers.items()
        }
        self.combinations = list(dict.fromkeys(map(self._without_idle_eot, combinations)))
        for combination in {combination[:3]: combination for combination in self.combinations}.values():
            check_derivative(
                combination, self.attacks[combination.attack], self._purifiers[combination.purifier], data.image_shape
            )
        self._plans: dict[int, list[list[AttackPlan]]] = {}
        is_raced = any(attack.order is Order.RACE for attack in self.attacks.values())
        if is_raced and next(iter(self._tried.values())).returns_probabilities:
            refuse_saturated(logits_all(self._logits, data.floats(), data.ids))
        while self.batch > 1 and not all(has_room_to_keep(plan, data) for plan in self.plans):
            self.batch //= 2
        if self.batch < inputs.batch:
            _log.warning(
                "This run uses --batch %d, so that the activations that its gradients keep fit in memory.", self.batch
            )

    def _without_idle_eot(self, combination: Combination) -> Combination:
        """Drop the `eot` option for a deterministic defence, which is attacked once for all EOT counts."""
        attack = self.attacks[combination.attack]
        is_random = self._tried[combination.purifier].random and not self.options.known_noise
        if is_random or "eot" not in attack.own_settings:
            return combination
        label = without_option(combination.attack, "eot")
        others = {key: value for key, value in attack.own_settings.items() if key != "eot"}
        self.attacks[label] = attack._replace(own_settings=others)
        return combination._replace(attack=label)

    def _by_rising_budget(self) -> list[list[AttackPlan]]:
        """The plans at the present batch, by attack. They are kept, since each counts its networks' calls once."""
        if self.batch not in self._plans:
            self._plans[self.batch] = list(self._make_plans())
        return self._plans[self.batch]

    def _make_plans(self) -> Iterator[list[AttackPlan]]:
        for _, combinations in itertools.groupby(self.combinations, lambda each: each._replace(budget=0)):
            plans: list[AttackPlan] = []
            for combination in combinations:
                attack = self.attacks[combination.attack]
                options = dataclasses.replace(self.options, **attack.own_settings)
                shared = (self._tried[combination.purifier], self.classes, options, self.batch)
                smaller = plans[-1] if plans else None
                begun_as_race = functools.cache(functools.partial(self.store.holds_race, combination))
                plans.append(within_call_cap(AttackPlan(combination, attack, *shared, smaller, begun_as_race)))
            yield plans

    @property
    def plans(self) -> list[AttackPlan]:
        """A plan for each combination, at the present batch."""
        return list(itertools.chain(*self._by_rising_budget()))

    def _divide(self, plans: list[AttackPlan], missing: range) -> Iterator[range]:
        """Divide the rows into chunks. An attack that was begun keeps its rows, whatever the devices are now."""
        begun = (rows for plan in plans for rows in self.store.begun(plan))
        longest_begun_at = {rows.start: rows for rows in sorted(begun, key=len) if rows.stop <= missing.stop}
        most = self.batch * jax.local_device_count()
        if not isinstance(plans[0].attack.outside, UserAttack):  # A user's attack cannot be saved while it runs.
            most = max(_CHUNK_PIXELS // self.data.image_size**2, _FEWEST_CHUNK_IMAGES, most)
        size, start = min(most, math.ceil(len(missing) / jax.process_count())), missing.start
        while start < missing.stop:
            later_starts = [other for other in longest_begun_at if other > start]
            rows = longest_begun_at.get(start) or range(start, min(start + size, missing.stop, *later_starts))
            yield rows
            start = rows.stop

    def plan(self, done: Done) -> list[EvaluationChunk]:
        chunks, asked = [], (combination.measurement for combination in self.combinations)
        all_names = list(dict.fromkeys([*done, *asked]))
        for plans in self._by_rising_budget():
            by_name = {plan.combination.measurement: plan for plan in plans}
            for names, missing in stretches(dict.fromkeys(by_name, self.images), done):
                needed = [by_name[name] for name in names]
                work = sum(Bound(plan).work for plan in needed)
                for rows in self._divide(plans, missing):
                    to_rate = self._to_rate(needed, rows, done, all_names)
                    rated = [rated_name(combination.measurement) for combination in to_rate]
                    of_checks = sum(self._judge.most_check_work(plan, rows) for plan in needed)
                    chunks.append(
                        EvaluationChunk(needed, [*names, *rated], rows, len(rows) * work + of_checks, to_rate)
                    )
        return list(_with_clean_scorings(sorted(chunks, key=lambda chunk: chunk.rows.start)))

    def _to_rate(
        self, plans: list[AttackPlan], rows: range, done: Done, names: list[str]
    ) -> dict[Combination, list[Combination]]:
        def lacks_ratings(rival: Combination) -> bool:
            name = rival.measurement
            return bool(done.get(name, set()).intersection(rows) - done.get(rated_name(name), set()))

        rivals = {plan.combination: rivals_among(names, plan.combination) for plan in plans if plan.random}
        return {combination: list(filter(lacks_ratings, own)) for combination, own in rivals.items() if own}

    def _first_of_each(self, chunks: list[EvaluationChunk]) -> list[tuple[AttackPlan, Dataset]]:
        firsts = {chunk.plan.combination[:3]: chunk for chunk in reversed(chunks)}
        return [(chunk.plan, self.data[chunk.rows.start : chunk.rows.stop]) for chunk in firsts.values()]

    def memory(self, chunks: list[EvaluationChunk]) -> int:
        return max(itertools.starmap(memory_needed, self._first_of_each(chunks)), default=0)

    def estimate(self, chunks: list[EvaluationChunk]) -> Estimate:
        for name in (name for name, attack in self.attacks.items() if isinstance(attack.outside, UserAttack)):
            _log.warning(
                "The cost of the attack %s cannot be determined before it runs, so the estimate leaves it out.", name
            )
        timings = {plan.combination[:3]: time_per_image(plan, data) for plan, data in self._first_of_each(chunks)}
        evaluations, seconds = 0, 0.0
        for chunk in chunks:
            attacks, timing = len(chunk.rows) * len(chunk.plans), timings[chunk.plan.combination[:3]]
            evaluations += attacks * Bound(chunk.plan).evaluations(len(chunk.rows))
            evaluations += chunk.clean_scorings * int(forward_calls(chunk.plan.defence))
            evaluations += self._judge.cosine_images(chunk.plan, chunk.rows) * cosine_evaluations(chunk.plan)
            seconds += attacks * timing.attack + (attacks * chunk.plan.draws + chunk.clean_scorings) * timing.scoring
        return Estimate(evaluations, self.memory(chunks), seconds)

    def run_chunk(self, chunk: EvaluationChunk, progress: Progress) -> ChunkResult:
        unreported = chunk.work

        def report(work: int) -> None:
            """Report no more than the chunk's work, which verification can exceed."""
            nonlocal unreported
            progress(min(work, unreported))
            unreported = max(0, unreported - work)

        results = []
        for plan in chunk.plans:
            purifier, name, gradient = plan.combination[:3]
            with doing(f"Running the attack {attack_label(name, gradient)} on {purifier}", compiles="the attack"):
                attack = self._attack(plan, chunk.rows, report)
            results.append(self._judge.score(plan, chunk.rows, attack, report))
            if plan.combination in chunk.to_rate:
                results.append(self._judge.rate(plan, chunk.rows, attack, chunk.to_rate[plan.combination], self.store))
        results.append(self._judge.compare_gradients(chunk.plan, chunk.rows))
        report(unreported)
        records, evaluations = joined([each.records for each in results]), sum(each.evaluations for each in results)
        return ChunkResult(records, evaluations, order=self.combinations.index(chunk.plan.combination))

    def _attack(self, plan: AttackPlan, rows: range, report: Progress) -> AttackProgress:
        data = self.data[rows.start : rows.stop]
        save = functools.partial(self.store.save, plan, rows, data)
        loop = AttackLoop(plan, data, report, save, SECONDS_BETWEEN_SAVES)
        if not (progress := self.store.load(plan, rows, data)):
            # Against another defence, an image that is already misclassified still gains from a larger budget.
            smaller = None if plan.transfers else plan.smaller
            progress = loop.begin(self._attack(smaller, rows, report) if smaller else None)
        finished = loop.run(progress)
        save(finished)
        return finished
