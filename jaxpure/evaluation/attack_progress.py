"""All that an attack on some images has found and spent so far."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpure.attacks.search import SearchState

Rows = Int[np.ndarray, " rows"]
RowValues = Float[np.ndarray, " rows"]
HostImages = Float[np.ndarray, "rows h w c"]

CARRIED = -2
"""In place of a stage, for an image that a smaller budget had broken."""


@dataclasses.dataclass
class Spent:
    """Time, and passes through the defence with their padding: with a gradient, without, and to choose candidates."""

    seconds: float = 0.0
    gradients: float = 0.0
    forwards: float = 0.0
    selections: float = 0.0
    gradients_by_stage: Float[np.ndarray, " stages"] | None = None
    """Kept where the stages' gradients differ in cost."""


@dataclasses.dataclass(kw_only=True)
class RaceProgress:
    """Where each image stands in the auto attack. Run folders store these fields by their names."""

    clean_margin: Float[np.ndarray, " batch"]
    path: Float[np.ndarray, "batch h w c"]
    """The image of the lowest margin, from which the next round goes on."""
    path_margin: Float[np.ndarray, " batch"]
    falls: Float[np.ndarray, "batch gradients"]
    """How far each gradient lowered the margin in the race."""
    misled: Bool[np.ndarray, " batch"]
    """Whether no gradient of the race did clearly better than random perturbations."""
    queue: Int[np.ndarray, "batch gradients"]
    """The gradients that are worth a turn, in order, and then -1."""
    turn: Int[np.ndarray, " batch"]
    """The place in the queue of the gradient whose turn it is."""
    gradient: Int[np.ndarray, " batch"]
    """The gradient of the next round, or -1 once the image has converged."""
    next_round: Int[np.ndarray, " batch"]
    scale: Float[np.ndarray, " batch"]
    """The size of the next round's steps, as a share of the race's."""
    stalls: Int[np.ndarray, " batch"]
    """The latest rounds in a row that hardly lowered the margin."""
    restarts: Int[np.ndarray, " batch"]
    """The restarts toward a wrong class that have ended."""
    restarting: Bool[np.ndarray, " batch"]
    trial: Float[np.ndarray, "batch h w c"]
    """Where a promising restart stands, if `trial_margin` is finite."""
    trial_margin: Float[np.ndarray, " batch"]
    calls: Float[np.ndarray, " batch"]
    """The purifier's calls that count against the image's cap."""


@dataclasses.dataclass(kw_only=True)
class AttackProgress:
    """The attack loop and its procedure are the only ones to change it."""

    ids: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, " batch"]
    images: Float[np.ndarray, "batch h w c"]
    """The best candidate of each; the result, once `stage` is past the last one."""
    correct: Float[np.ndarray, " batch"]
    """The share of selection draws on which that candidate is classified correctly. At 0 the image is broken."""
    broken_by: Int[np.ndarray, " batch"]
    """The stage that broke it, `CARRIED` or -1."""
    gradients: Int[np.ndarray, " batch"]
    zero_gradients: Int[np.ndarray, " batch"]
    not_finite_gradients: Int[np.ndarray, " batch"]
    curve: Float[np.ndarray, " points"]
    """The in-loop accuracy summed over the images, through the finished stages."""
    margin_loss: Float[np.ndarray, " batch"] | None = None
    """The wrong classes' mean lead at the candidate, if the attack selects."""
    targets: Int[np.ndarray, "batch ranks"] | None = None
    """The most likely wrong classes at the clean image, if the attack selects."""
    velocity: Float[np.ndarray, "batch h w c"] | None = None
    """What one warm-started stage hands to the next, besides the best candidate."""
    projected: Bool[np.ndarray, " batch"] | None = None
    """Whether a user's attack returned an image beyond the budget or [0, 1]."""
    race: RaceProgress | None = None
    spent: Spent = dataclasses.field(default_factory=Spent)
    stage: int = 0
    search: SearchState | None = None
    """The current stage's state, of the images that were not broken when it began. Up to date only when saved."""

    @classmethod
    def at(
        cls, ids: Int[np.ndarray, " batch"], labels: Int[np.ndarray, " batch"], images: HostImages
    ) -> "AttackProgress":
        """The progress of an attack that has done nothing to these images yet."""
        count = len(ids)
        return cls(
            ids=ids,
            labels=labels,
            images=images,
            correct=np.ones(count),
            broken_by=np.full(count, -1),
            gradients=np.zeros(count, np.int64),
            zero_gradients=np.zeros(count, np.int64),
            not_finite_gradients=np.zeros(count, np.int64),
            curve=np.zeros(0),
        )

    def keep_better(
        self, rows: Rows, images: HostImages, correct: RowValues, margin_loss: RowValues
    ) -> Bool[np.ndarray, " rows"]:
        """Keep each candidate that is classified correctly less often, or as often with a lower margin; say which."""
        assert self.margin_loss is not None
        better = (correct < self.correct[rows]) | (
            (correct == self.correct[rows]) & (margin_loss > self.margin_loss[rows])
        )
        self.images[rows[better]] = images[better]
        self.correct[rows[better]] = correct[better]
        self.margin_loss[rows[better]] = margin_loss[better]
        return better
