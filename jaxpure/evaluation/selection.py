"""Rating an attack's candidates on draws that neither the attack nor the scoring sees."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.scoring import Scorer


class Rating(NamedTuple):
    """The share of draws that are right, the wrong classes' mean lead, and their mean logits."""

    right: Float[np.ndarray, " rows"]
    lead: Float[np.ndarray, " rows"]
    wrong_logits: Float[np.ndarray, "rows classes"]


@dataclasses.dataclass(frozen=True)
class Selector:
    """A candidate that is wrong on all of the scorer's draws gets as many again, up to `confirmations` times.

    With a `target`, a draw counts as right unless it gives that class, and the lead is that class's.
    """

    scorer: Scorer
    target: int | None = None
    confirmations: int = 0

    def rate(
        self,
        ids: Int[np.ndarray, " rows"],
        images: Float[np.ndarray, "rows h w c"],
        labels: Int[np.ndarray, " rows"],
        spent: Spent,
    ) -> Rating:
        """Adds what it takes to `spent`."""

        def logits_of(scorer: Scorer, rows: np.ndarray | slice) -> np.ndarray:
            predictions = scorer(ids[rows], images[rows], Stream.SELECTION)
            spent.selections += predictions.purifications
            spent.seconds += predictions.seconds
            return predictions.logits

        aims = self.target is not None
        labels = np.full_like(labels, self.target) if aims else labels

        def share_right(logits: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
            return ((logits.argmax(-1) == labels[rows]) != aims).mean(0)

        logits = logits_of(self.scorer, slice(None))
        right = share_right(logits, slice(None))
        for sets_so_far in range(1, self.confirmations + 1):
            if len(fallen := np.flatnonzero(right == 0)):
                later = dataclasses.replace(self.scorer, first_draw=sets_so_far * self.scorer.draws)
                right[fallen] = share_right(logits_of(later, fallen), fallen) / (sets_so_far + 1)
        is_label = np.arange(logits.shape[-1]) == labels[:, None]
        wrong_logits = np.where(is_label, -np.inf, logits)
        lead = wrong_logits.max(-1) - (logits * is_label).sum(-1)
        return Rating(right, (-lead if aims else lead).mean(0), wrong_logits.mean(0))
