"""One attack on one chunk of images: its stages in turn, and the choice among their candidates."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.search import SearchState, first_state, run_search
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.evaluation.attack_progress import AttackProgress, Spent
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.protocols import Progress
from jaxpure.purifiers.baselines import Identity
from jaxpure.sharding import padded_count

Rows = Int[np.ndarray, " rows"]

_NARROWING = 4


class _Rating(NamedTuple):
    """Of candidates, over the selection draws."""

    right: Float[np.ndarray, " rows"]
    lead: Float[np.ndarray, " rows"]
    wrong_logits: Float[np.ndarray, "rows classes"]


def _width(unfinished: int, widest: int) -> int:
    """Of a few batch sizes, the one for so many images. Only where the device is not full is padding free."""
    widths = [widest]
    while widths[-1] > jax.local_device_count():
        widths.append(padded_count(max(1, widths[-1] // _NARROWING)))
    if jax.default_backend() == "cpu":
        return next((width for width in widths if width <= unfinished), widths[-1])
    return next((width for width in reversed(widths) if width >= unfinished), widest)


def _rows_of(state: SearchState, rows: Rows) -> SearchState:
    """A copy on the host."""
    return jax.tree.map(lambda array: np.asarray(array)[rows], state)


def _put_rows(state: SearchState, rows: Rows, new: SearchState) -> None:
    """Write the first rows of `new` over those rows of `state`."""
    for array, values in zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True):
        array[rows] = values[: len(rows)]


class AttackLoop:
    """Runs a plan's attack on `data`.

    `report` is told of passes through the defence. `offer` is shown the progress whenever it could be stored.
    """

    def __init__(
        self,
        plan: AttackPlan,
        data: Dataset,
        report: Progress = lambda passes: None,
        offer: Callable[[AttackProgress], None] = lambda progress: None,
    ) -> None:
        self.plan, self.report, self.offer = plan, report, offer
        self.ids, self.clean, self.labels = data.ids, data.floats(), data.require_labels()
        self.selector = plan.selector(len(data))

    def run(self, progress: AttackProgress | None = None) -> AttackProgress:
        """Go on from stored progress, or else from the clean images."""
        progress = progress or self._begin()
        for stage in self.plan.stages[progress.stage :]:
            unbroken = np.flatnonzero(progress.right > 0)
            curve = np.zeros((len(self.ids), len(stage.search.curve_at)))
            if len(unbroken):
                state = self._search(progress, stage, unbroken)
                right_before = progress.right[unbroken, None] if progress.stage else 1
                curve[unbroken] = np.minimum(state.curve, right_before)
                self._choose(progress, stage, state, unbroken)
            progress.curve = np.concatenate([progress.curve, curve.sum(0)])
            progress.stage += 1
            self.offer(progress)
        return progress

    def first_state(self, stage: Stage, rows: Rows, targets: Int[np.ndarray, " batch"]) -> SearchState:
        """The state of those rows before any tick."""
        address = zlib.crc32(f"{stage.name} {stage.rank}".encode()) >> 1
        keys = addressed(image_keys(self.plan.options.seed, self.ids), Stream.ATTACK, address)
        return _rows_of(first_state(stage.search, keys, self.clean, self.labels, targets.astype(np.int32)), rows)

    def _begin(self) -> AttackProgress:
        count = len(self.ids)
        progress = AttackProgress(
            ids=self.ids,
            labels=self.labels,
            images=self.clean.copy(),
            right=np.ones(count),
            broken_by=np.full(count, -1),
            gradients=np.zeros(count, np.int64),
            zero_gradients=np.zeros(count, np.int64),
            not_finite_gradients=np.zeros(count, np.int64),
            curve=np.zeros(0),
        )
        if self.selector:
            rating = self._rate(np.arange(count), self.clean, progress.spent)
            ranks = 1 + max(stage.rank for stage in self.plan.stages)
            progress.right, progress.lead = rating.right, rating.lead
            progress.targets = np.argsort(-rating.wrong_logits, axis=1, kind="stable")[:, :ranks]
        return progress

    def _rate(self, rows: Rows, images: Float[np.ndarray, "rows h w c"], spent: Spent) -> _Rating:
        assert self.selector
        predictions, labels = self.selector(self.ids[rows], images, Stream.SELECTION), self.labels[rows]
        spent.selections += predictions.purifications
        spent.seconds += predictions.seconds
        logits = predictions.logits
        is_label = np.arange(logits.shape[-1]) == labels[:, None]
        wrong_logits = np.where(is_label, -np.inf, logits)
        lead = wrong_logits.max(-1) - (logits * is_label).sum(-1)
        return _Rating((logits.argmax(-1) == labels).mean(0), lead.mean(0), wrong_logits.mean(0))

    def _search(self, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        """Run the stage to its end on those rows, and return its last state."""
        search, view = stage.search, self.plan.view
        if progress.search is None:
            targets = self.labels if progress.targets is None else progress.targets[:, stage.rank]
            progress.search = self.first_state(stage, rows, targets)
        # A tick of the bare classifier is so short that returning to the host after each would show.
        ticks = np.int32(10 if isinstance(view.purify, Identity) else 1)
        while len(unfinished := np.flatnonzero(~progress.search.finished)):
            width = _width(len(unfinished), self.plan.widest(stage, len(self.ids)))
            # The least advanced go first, so that all finish together and few ticks run on a narrow batch.
            chosen = unfinished[np.argsort(progress.search.tick[unfinished], kind="stable")[:width]]
            before = _rows_of(progress.search, np.pad(chosen, (0, width - len(chosen)), "edge"))
            after, seconds = run_search.timed(view, search, ticks, before)
            _put_rows(progress.search, chosen, after)
            passes = (after.tick - before.tick) * search.draws.count
            progress.spent.gradients += int(passes.sum()) * search.gradient_passes
            progress.spent.forwards += int(passes.sum()) * search.forward_passes
            progress.spent.seconds += seconds
            self.report(int(passes[: len(chosen)].sum()))
            self.offer(progress)
        last, progress.search = progress.search, None
        progress.gradients[rows] += last.tick * search.gradient_passes
        progress.zero_gradients[rows] += last.zero_gradients
        progress.not_finite_gradients[rows] += last.not_finite_gradients
        return last

    def _choose(self, progress: AttackProgress, stage: Stage, state: SearchState, rows: Rows) -> None:
        """Keep each image's best candidate: the one that is right least often, and then the one of largest lead."""
        clean = self.clean[rows]
        tried = [clean]
        for candidate in stage.search.candidates(state):
            # Whatever a search returns, only a finite image within the budget and the pixel range is scored.
            finite = jnp.where(np.isfinite(candidate), candidate, clean)
            images = np.asarray(stage.search.ball.project(jnp.asarray(clean), finite))
            is_new = np.all([(images != earlier).any((1, 2, 3)) for earlier in tried], axis=0)
            tried.append(images)
            if not self.selector:
                progress.images[rows] = images
            elif np.any(is_new):
                self._keep_if_better(progress, rows[is_new], images[is_new])
        broken = rows[progress.right[rows] == 0]
        progress.broken_by[broken] = progress.stage

    def _keep_if_better(self, progress: AttackProgress, rows: Rows, images: Float[np.ndarray, "rows h w c"]) -> None:
        assert progress.lead is not None
        rating = self._rate(rows, images, progress.spent)
        ties = rating.right == progress.right[rows]
        better = (rating.right < progress.right[rows]) | (ties & (rating.lead > progress.lead[rows]))
        progress.images[rows[better]] = images[better]
        progress.right[rows[better]] = rating.right[better]
        progress.lead[rows[better]] = rating.lead[better]
