"""Turning a finished attack on a chunk of images into records: scores, checks, selection results and cosines."""

import collections
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxpure.activity import doing
from jaxpure.attacks.gradients import mode_named
from jaxpure.data.dataset import Dataset
from jaxpure.devices.sharding import padded_count
from jaxpure.diffusion.noise import Stream
from jaxpure.errors import RunError
from jaxpure.evaluation.attack_progress import AttackProgress, HostImages, Rows, Spent
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.checks import CHECKED_IMAGES, Checker, most_work
from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.cost import Counter, attack_calls, cosine_evaluations, forward_calls, scoring_work
from jaxpure.evaluation.gradient_check import adjoint_records, cosine_records
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.records import cost_records, curve_records, image_records, picture_records, rating_records
from jaxpure.evaluation.scoring import Predictions
from jaxpure.protocols import Progress
from jaxpure.purifiers.cost import all_calls, score_calls
from jaxpure.runs.job import ChunkResult
from jaxpure.runs.older_formats import threat_of_stored_images
from jaxpure.threats.host import on_host

_PICTURED_IMAGES = 6
_COSINE_IMAGES = 4


def _surviving_rows(plan: AttackPlan, data: Dataset, robust: Predictions) -> Rows:
    """The images on which the attack failed for some noise sample. The images of a target class are not among them."""
    classes, target = robust.logits.argmax(-1), plan.options.target
    failed = classes == data.labels if target is None else (classes != target) & (data.labels != target)
    return np.flatnonzero(failed.any(0))


def _checked_images(plan: AttackPlan, data: Dataset, attack: AttackProgress) -> HostImages:
    """Make the attacked images from the attack's points, once the threat model has confirmed that it allows them."""
    clean, threat = data.floats(), threat_of_stored_images(plan.threat, data.image_shape)
    if len(refused := data.ids[~on_host(threat.allows, clean, attack.points)]):
        raise RunError(
            f"The attack {plan.combination.attack} returned a result beyond the {threat.norm} budget for image "
            f"{refused[0]}, so the image was not scored."
        )
    return on_host(threat.image, clean, attack.points)


def clean_key(plan: AttackPlan, rows: range) -> tuple[str, int, range]:
    """What the predictions on the clean images depend on. Consecutive chunks with the same key share them."""
    return plan.combination.purifier, plan.combination.seed, rows


class Judge:
    """Scores and checks attacks on the run's `data`. With `class_names`, it records the first images for a figure.

    Those images, the checks and the cosines are recorded under the `first_seed` only.
    """

    def __init__(self, data: Dataset, first_seed: int, class_names: Sequence[str] | None) -> None:
        self._data, self._first_seed, self._class_names = data, first_seed, class_names
        self._latest_clean: dict[tuple[str, int, range], Predictions] = {}
        self._survivors: dict[Combination, dict[int, int]] = collections.defaultdict(dict)
        """The number of survivors that each chunk has offered to the checks, by the chunk's first row."""

    @doing("Scoring the images", compiles="the scoring")
    def score(self, plan: AttackPlan, rows: range, attack: AttackProgress, report: Progress) -> ChunkResult:
        """Score the attacked and the clean images, and check the attack on the first survivors."""
        data, seed = self._data[rows.start : rows.stop], plan.combination.seed
        has_pictures = self._class_names and seed == self._first_seed
        pictured = len(range(rows.start, min(rows.stop, _PICTURED_IMAGES))) if has_pictures else 0
        scorer, work = plan.scorer(len(data)), scoring_work(plan)
        attacked = _checked_images(plan, data, attack)

        def report_scored(count: int) -> None:
            report(count * work)

        robust = scorer(data.ids, attacked, Stream.SCORING, report_scored, pictured)
        purifications = robust.purifications
        if (key := clean_key(plan, rows)) not in self._latest_clean:
            self._latest_clean = {key: scorer(data.ids, data.floats(), Stream.SCORING, report_scored)}
            purifications += self._latest_clean[key].purifications
        records = {"evaluate": image_records(plan, data, attack, self._latest_clean[key], robust)}
        if plan.stages:
            records["evaluate_curve"] = curve_records(plan, attack)
        if pictured:
            records["evaluate_pictures"] = picture_records(plan, data, attacked, robust, self._class_names or ())

        before = sum(count for start, count in self._survivors[plan.combination].items() if start < rows.start)
        survivors = _surviving_rows(plan, data, robust)[: max(CHECKED_IMAGES - before, 0)]
        self._survivors[plan.combination][rows.start] = len(survivors)
        check_calls: dict[Counter, float] = {score_calls: 0.0, all_calls: 0 * all_calls(plan.defence.purify)}
        if len(survivors) and seed == self._first_seed:
            checker = Checker(plan, data, attack, survivors, len(self._data), report)
            found = checker.records(before)
            records |= {} if found is None else {"evaluate_checks": found}
            check_calls = checker.calls
        records["evaluate_cost"] = cost_records(plan, attack, robust, check_calls[all_calls])
        evaluations = attack_calls(plan, attack.spent, score_calls) + purifications * forward_calls(plan.defence)
        return ChunkResult(records, int(evaluations + check_calls[score_calls]))

    @doing("Finding the strongest attack on each image")
    def rate(
        self, plan: AttackPlan, rows: range, attack: AttackProgress, rivals: Sequence[Combination], store: AttackFiles
    ) -> ChunkResult:
        """Evaluate the attack's images, and the stored images of `rivals`, on the worst case's selection samples."""
        data, spent = self._data[rows.start : rows.stop], Spent()
        tables = [
            rating_records(
                plan, plan.combination, data, on_host(plan.threat.image, data.floats(), attack.points), spent
            )
        ]
        for rival in rivals:
            for ids, images in store.results(rival.attacked_as(plan.defence.purify), rows):
                _, own, theirs = np.intersect1d(data.ids, ids, return_indices=True)
                tables += [rating_records(plan, rival, data[own], images[theirs], spent)] if len(own) else []
        evaluations = int(spent.selections * forward_calls(plan.defence))
        return ChunkResult({"evaluate_ratings": pd.concat(tables, ignore_index=True)}, evaluations)

    def most_check_work(self, plan: AttackPlan, rows: range) -> int:
        """The work that the progress meter reserves for the checks, all in the first chunk, where they usually run."""
        is_checked = rows.start == 0 and plan.combination.seed == self._first_seed
        return most_work(plan, len(self._data)) if is_checked else 0

    def cosine_images(self, plan: AttackPlan, rows: range) -> int:
        """Count the rows that get a cosine: those among the run's first, if the attack's gradient is approximate."""
        is_approximate = mode_named(plan.combination.gradient).approximate and not plan.attack.black_box
        is_checked = is_approximate and plan.combination.seed == self._first_seed
        return len(range(rows.start, min(rows.stop, _COSINE_IMAGES))) if is_checked else 0

    @doing("Comparing the gradient with the exact one", compiles="the exact gradient")
    def compare_gradients(self, plan: AttackPlan, rows: range) -> ChunkResult:
        """Compare an approximate gradient with the exact one at the clean images, once for all budgets."""
        data, records, images = self._data[rows.start : rows.stop], {}, 0
        if plan.attacked_as.gradient == "adjoint" and plan.combination.seed == self._first_seed:
            compared = data[: plan.batch]
            records["evaluate_adjoint"] = adjoint_records(plan, compared)
            images += padded_count(len(compared))
        if checked := self.cosine_images(plan, rows):
            records["evaluate_gradient"] = cosine_records(plan, data[:checked])
            images += checked * padded_count(1)
        return ChunkResult(records, images * cosine_evaluations(plan))
