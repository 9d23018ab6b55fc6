"""All that an attack on some images has found and spent so far."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpure.attacks.search import SearchState

Rows = Int[np.ndarray, " rows"]
RowValues = Float[np.ndarray, " rows"]
RowMask = Bool[np.ndarray, " rows"]
HostImages = Float[np.ndarray, "rows h w c"]
HostPoints = Float[np.ndarray, "rows h w values"]
"""The points that an attack optimises: the attacked images, or what the threat model makes them from, such as flows."""

CARRIED = -2
"""The value of `broken_by` for an image that the attack at a smaller budget had broken."""


@dataclasses.dataclass
class Spent:
    """An attack's time, and its passes through the defence, including those for a batch's padding.

    `gradients` counts the passes with a gradient, `forwards` those without, and `selections` those on selection
    samples.
    """

    seconds: float = 0.0
    gradients: float = 0.0
    forwards: float = 0.0
    selections: float = 0.0
    gradients_by_stage: Float[np.ndarray, " stages"] | None = None
    """The gradients of each stage, recorded only if the stages' gradients differ in cost."""
    spared_calls: float = 0.0
    """The calls of all the purifier's networks that were saved by keeping activations instead of recomputing them."""
    spared_score_calls: float = 0.0


@dataclasses.dataclass(kw_only=True)
class RaceProgress:
    """Each image's state in the auto attack. Run folders store these fields by their names."""

    clean_margin: Float[np.ndarray, " batch"]
    path: Float[np.ndarray, "batch h w c"]
    """The iterate with the lowest margin, from which the next round continues."""
    path_margin: Float[np.ndarray, " batch"]
    falls: Float[np.ndarray, "batch gradients"]
    """How far each gradient lowered the margin in the race."""
    misled: Bool[np.ndarray, " batch"]
    """Whether no gradient of the race did clearly better than random perturbations."""
    queue: Int[np.ndarray, "batch gradients"]
    """The indices of the gradients that get a turn, in order, padded with -1."""
    turn: Int[np.ndarray, " batch"]
    """The place in the queue of the gradient whose turn it is."""
    gradient: Int[np.ndarray, " batch"]
    """The gradient of the next round, or -1 once the image has converged."""
    next_round: Int[np.ndarray, " batch"]
    scale: Float[np.ndarray, " batch"]
    """The size of the next round's steps, as a share of the race's."""
    stalls: Int[np.ndarray, " batch"]
    """The number of consecutive rounds, up to the latest, that hardly lowered the margin."""
    restarts: Int[np.ndarray, " batch"]
    """The number of finished restarts toward a wrong class."""
    restarting: Bool[np.ndarray, " batch"]
    trial: Float[np.ndarray, "batch h w c"]
    """The latest iterate of a promising restart, if `trial_margin` is finite."""
    trial_margin: Float[np.ndarray, " batch"]
    calls: Float[np.ndarray, " batch"]
    """The purifier's calls that count against the image's cap."""


@dataclasses.dataclass(kw_only=True)
class AttackProgress:
    """An attack's results so far on a chunk of images. Only the attack loop and its procedure change them."""

    ids: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, " batch"]
    points: Float[np.ndarray, "batch h w c"]
    """Each image's best candidate, which is the result once `stage` is past the last stage."""
    correct: Float[np.ndarray, " batch"]
    """The share of selection samples on which that candidate is classified correctly. At 0 the image is broken."""
    broken_by: Int[np.ndarray, " batch"]
    """The index of the stage that broke each image, `CARRIED`, or -1 if none has."""
    gradients: Int[np.ndarray, " batch"]
    zero_gradients: Int[np.ndarray, " batch"]
    not_finite_gradients: Int[np.ndarray, " batch"]
    curve: Float[np.ndarray, " points"]
    """The in-loop accuracy summed over the images, through the finished stages."""
    margin_loss: Float[np.ndarray, " batch"] | None = None
    """The best candidate's negative margin, averaged over noise samples, if the attack selects among candidates."""
    targets: Int[np.ndarray, "batch ranks"] | None = None
    """The most likely wrong classes at the clean image, if the attack selects among candidates."""
    velocity: Float[np.ndarray, "batch h w c"] | None = None
    """The momentum that one warm-started stage hands to the next."""
    projected: Bool[np.ndarray, " batch"] | None = None
    """Whether a user's attack returned an image beyond the budget or [0, 1]."""
    clean_margin: Float[np.ndarray, " batch"] | None = None
    """The margin of each clean image that a short auto attack's staged gradients have not broken."""
    race: RaceProgress | None = None
    spent: Spent = dataclasses.field(default_factory=Spent)
    stage: int = 0
    search: SearchState | None = None
    """The current search's state on the images that take part in its stage. It is up to date only when saved."""

    @classmethod
    def at(
        cls, ids: Int[np.ndarray, " batch"], labels: Int[np.ndarray, " batch"], points: HostPoints
    ) -> "AttackProgress":
        """The progress of an attack that has not moved these points yet."""
        count = len(ids)
        return cls(
            ids=ids,
            labels=labels,
            points=points,
            correct=np.ones(count),
            broken_by=np.full(count, -1),
            gradients=np.zeros(count, np.int64),
            zero_gradients=np.zeros(count, np.int64),
            not_finite_gradients=np.zeros(count, np.int64),
            curve=np.zeros(0),
        )

    def keep_better(self, rows: Rows, points: HostPoints, correct: RowValues, loss: RowValues) -> RowMask:
        """Keep each candidate of lower accuracy, or of equal accuracy and higher margin `loss`, and return which."""
        assert self.margin_loss is not None
        better = (correct < self.correct[rows]) | ((correct == self.correct[rows]) & (loss > self.margin_loss[rows]))
        self.points[rows[better]] = points[better]
        self.correct[rows[better]] = correct[better]
        self.margin_loss[rows[better]] = loss[better]
        return better
