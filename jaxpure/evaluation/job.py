"""An evaluation as a job. A chunk is one combination on some images: attacked, then scored."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from jaxpure.attacks.defence import Defence
from jaxpure.channels import taking
from jaxpure.contracts import count_classes
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress
from jaxpure.evaluation.attack_store import AttackStore
from jaxpure.evaluation.combinations import Combination, applicable, check_derivative, is_random
from jaxpure.evaluation.cost import attack_calls, check_evaluations, memory_needed, seconds_per_image, upper_bound
from jaxpure.evaluation.gradient_check import adjoint_records, checked_images, cosine_records
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.records import cost_records, curve_records, image_records
from jaxpure.evaluation.scoring import Predictions
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.protocols import Logits, Progress, Purify, as_pytree
from jaxpure.purifiers.cost import score_calls
from jaxpure.runs.job import ChunkResult, Done, Estimate, Job
from jaxpure.sharding import padded_count, replicated

SECONDS_BETWEEN_SAVES = 30.0
_CHUNK_PIXELS = 256 * 32 * 32
_FEWEST_CHUNK_IMAGES = 16


class EvaluationChunk(NamedTuple):
    """`work` is the most passes through the defence that it can take."""

    plan: AttackPlan
    rows: range
    work: int

    @property
    def measurements(self) -> list[str]:
        """Its one combination."""
        return [self.plan.combination.measurement]


class EvaluationJob(Job[EvaluationChunk]):
    """Every purifier under every attack and gradient mode that applies to it."""

    def __init__(
        self,
        purifiers: Mapping[str, Purify],
        logits: Logits,
        data: Dataset,
        options: EvaluationOptions,
        attacks: AttackStore,
        batch: int,
    ) -> None:
        self.data, self.options, self.attacks = data, options, attacks
        self.images, self.batch = len(data), batch
        shape = data.image_shape
        self._logits = replicated(taking("The classifier", as_pytree(logits), "classifier", shape))
        self._purifiers = {
            name: replicated(taking(name, as_pytree(purify), "purifier", shape)) for name, purify in purifiers.items()
        }
        self.classes = count_classes("The classifier", self._logits, shape)
        self.combinations = applicable(self._purifiers, options.attack, options.gradient)
        self._random = {name: is_random(name, purify, shape) for name, purify in self._purifiers.items()}
        for combination in self.combinations:
            check_derivative(combination, self._purifiers[combination.purifier], shape)
        self._latest_clean: dict[tuple[str, range], Predictions] = {}

    def _plan_of(self, combination: Combination) -> AttackPlan:
        defence = Defence(self._purifiers[combination.purifier], self._logits)
        random = self._random[combination.purifier]
        return AttackPlan(combination, defence, random, self.classes, self.options, self.batch)

    @property
    def plans(self) -> list[AttackPlan]:
        """One for each combination, at the present batch."""
        return [self._plan_of(combination) for combination in self.combinations]

    def _divide(self, plan: AttackPlan, missing: range) -> Iterator[range]:
        """Into chunks' rows. An attack that was begun keeps its rows, whatever the devices are now."""
        fitting = sorted((rows for rows in self.attacks.begun(plan) if rows.stop <= missing.stop), key=len)
        longest_begun_at = {rows.start: rows for rows in fitting}
        fills_devices = self.batch * jax.local_device_count()
        most = max(_CHUNK_PIXELS // self.data.image_size**2, _FEWEST_CHUNK_IMAGES, fills_devices)
        size, start = min(most, math.ceil(len(missing) / jax.process_count())), missing.start
        while start < missing.stop:
            later_starts = [other for other in longest_begun_at if other > start]
            rows = longest_begun_at.get(start) or range(start, min(start + size, missing.stop, *later_starts))
            yield rows
            start = rows.stop

    def plan(self, done: Done) -> list[EvaluationChunk]:
        chunks = []
        for plan in self.plans:
            finished, passes = done.get(plan.combination.measurement, set()), upper_bound(plan).passes
            for is_finished, group in itertools.groupby(range(self.images), finished.__contains__):
                if not is_finished:
                    stretch = list(group)
                    missing = range(stretch[0], stretch[-1] + 1)
                    chunks += [EvaluationChunk(plan, rows, len(rows) * passes) for rows in self._divide(plan, missing)]
        return sorted(chunks, key=lambda chunk: chunk.rows.start)

    def cost(self, chunk: EvaluationChunk) -> float:
        """A pass through the classifier counts as one of the score network."""
        return len(chunk.rows) * sum(upper_bound(chunk.plan))

    def _first_of_each(self, chunks: list[EvaluationChunk]) -> list[tuple[AttackPlan, Dataset]]:
        firsts = {chunk.plan.combination: chunk for chunk in reversed(chunks)}
        return [(plan, self.data[rows.start : rows.stop]) for plan, rows, _ in firsts.values()]

    def memory(self, chunks: list[EvaluationChunk]) -> int:
        return max(itertools.starmap(memory_needed, self._first_of_each(chunks)), default=0)

    def estimate(self, chunks: list[EvaluationChunk]) -> Estimate:
        per_image = {plan.combination: seconds_per_image(plan, data) for plan, data in self._first_of_each(chunks)}
        evaluations, seconds = 0, 0.0
        for plan, rows, _ in chunks:
            evaluations += len(rows) * upper_bound(plan).evaluations
            evaluations += checked_images(plan, rows) * check_evaluations(plan)
            seconds += len(rows) * per_image[plan.combination]
        return Estimate(evaluations, self.memory(chunks), seconds)

    def run_chunk(self, chunk: EvaluationChunk, progress: Progress) -> ChunkResult:
        unreported = chunk.work

        def report(passes: int) -> None:
            """Verification can go beyond the bound."""
            nonlocal unreported
            progress(min(passes, unreported))
            unreported = max(0, unreported - passes)

        data = self.data[chunk.rows.start : chunk.rows.stop]
        result = self._score(chunk, data, self._attack(chunk, data, report), report)
        report(unreported)
        return result

    def _attack(self, chunk: EvaluationChunk, data: Dataset, report: Progress) -> AttackProgress:
        save = functools.partial(self.attacks.save, chunk.plan, chunk.rows)
        loop = AttackLoop(chunk.plan, data, report, save, SECONDS_BETWEEN_SAVES)
        finished = loop.run(self.attacks.load(chunk.plan, chunk.rows, data))
        save(finished)
        return finished

    def _score(self, chunk: EvaluationChunk, data: Dataset, attack: AttackProgress, report: Progress) -> ChunkResult:
        plan, scorer = chunk.plan, chunk.plan.scorer(len(data))
        robust = scorer(data.ids, attack.images, Stream.SCORING, report)
        purifications = robust.purifications
        # A purifier's chunks on the same images follow one another, and share its clean predictions.
        key = (plan.combination.purifier, chunk.rows)
        if key not in self._latest_clean:
            self._latest_clean = {key: scorer(data.ids, data.floats(), Stream.SCORING)}
            purifications += self._latest_clean[key].purifications
        records = {
            "evaluate": image_records(plan, data, attack, self._latest_clean[key], robust),
            "evaluate_curve": curve_records(plan, attack),
            "evaluate_cost": cost_records(plan, attack, robust),
        }
        evaluations = attack_calls(plan, attack.spent, score_calls) + purifications * score_calls(plan.defence.purify)
        if plan.attacked_as.gradient == "adjoint":
            compared = data[: self.batch]
            records["evaluate_adjoint"] = adjoint_records(plan, compared)
            evaluations += padded_count(len(compared)) * check_evaluations(plan)
        if checked := checked_images(plan, chunk.rows):
            records["evaluate_gradient"] = cosine_records(plan, data[:checked])
            evaluations += checked * padded_count(1) * check_evaluations(plan)
        return ChunkResult(records, int(evaluations), order=self.combinations.index(plan.combination))
