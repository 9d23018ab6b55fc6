"""Evaluating an attack's candidates on selection samples: noise that neither the attack nor the scoring uses."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.search import CERTAIN_DRAWS
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_progress import HostImages, RowValues, Spent
from jaxpure.evaluation.scoring import Scorer

SELECTION_DRAWS = 16
CONFIRMATIONS = CERTAIN_DRAWS // SELECTION_DRAWS - 1
"""An image is broken for certain once it is misclassified on 16 selection samples and on three more such sets.

An image that is classified correctly with probability p is taken to be broken with probability (1 - p)⁶⁴. For any p,
stopping its attack then adds at most 0.6 percentage points to the robust accuracy.
"""
_GRADIENTS_PER_DRAW = 10


def draws_in_proportion(gradients: int, fewest: int, most: int) -> int:
    """The selection samples for an attack of this many gradients. A fixed number would dominate a short attack."""
    return min(max(gradients // _GRADIENTS_PER_DRAW, fewest), most)


class Rating(NamedTuple):
    """Candidates' results on selection samples.

    `correct` is the share of samples on which the attack fails, `margins` has each sample's margin, and `wrong_logits`
    has the mean logits of the wrong classes.
    """

    correct: RowValues
    margins: Float[np.ndarray, "draws rows"]
    wrong_logits: Float[np.ndarray, "rows classes"]

    def likeliest_wrong(self, count: int) -> Int[np.ndarray, "rows count"]:
        """Each image's wrong classes of the highest mean logits, from the highest down."""
        return np.argsort(-self.wrong_logits, axis=1, kind="stable")[:, :count]


@dataclasses.dataclass(frozen=True)
class Selector:
    """A sequential test: a candidate that is misclassified on all of the scorer's samples gets another set of samples.

    This repeats up to `confirmations` times, and ends at the first set with a correctly classified sample. With a
    `target`, the attack fails on a sample unless the sample is classified as the target, and the margin is the
    strongest other logit minus the target's.
    """

    scorer: Scorer
    target: int | None = None
    confirmations: int = 0
    stream: Stream = Stream.SELECTION

    def rate(
        self, ids: Int[np.ndarray, " rows"], images: HostImages, labels: Int[np.ndarray, " rows"], spent: Spent
    ) -> Rating:
        """Evaluate the images on selection samples, and add the time and the number of purifications to `spent`."""

        targeted = self.target is not None
        labels = np.full_like(labels, self.target) if targeted else labels

        def sample(rows: np.ndarray | slice, sets_so_far: int) -> tuple[np.ndarray, RowValues]:
            scorer = dataclasses.replace(self.scorer, first_draw=sets_so_far * self.scorer.draws)
            predictions = scorer(ids[rows], images[rows], self.stream)
            spent.selections += predictions.purifications
            spent.seconds += predictions.seconds
            return predictions.logits, ((predictions.logits.argmax(-1) == labels[rows]) != targeted).mean(0)

        logits, correct = sample(slice(None), 0)
        for sets_so_far in range(1, self.confirmations + 1):
            if len(broken := np.flatnonzero(correct == 0)):
                correct[broken] = sample(broken, sets_so_far)[1] / (sets_so_far + 1)
        is_label = np.arange(logits.shape[-1]) == labels[:, None]
        wrong_logits = np.where(is_label, -np.inf, logits)
        margins = (logits * is_label).sum(-1) - wrong_logits.max(-1)
        return Rating(correct, -margins if targeted else margins, wrong_logits.mean(0))
