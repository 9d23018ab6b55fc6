"""All that an attack on some images has found and spent so far."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpure.attacks.search import SearchState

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
    """In a relay, whose stages' gradients differ in cost."""


@dataclasses.dataclass(kw_only=True)
class AttackProgress:
    """The attack loop owns it, and is the only one to change it."""

    ids: Int[np.ndarray, " batch"]
    labels: Int[np.ndarray, " batch"]
    images: Float[np.ndarray, "batch h w c"]
    """The best candidate of each; the result, once `stage` is past the last one."""
    right: Float[np.ndarray, " batch"]
    """The share of selection draws on which that candidate is classified correctly. At 0 the image is broken."""
    broken_by: Int[np.ndarray, " batch"]
    """The stage that broke it, `CARRIED` or -1."""
    gradients: Int[np.ndarray, " batch"]
    zero_gradients: Int[np.ndarray, " batch"]
    not_finite_gradients: Int[np.ndarray, " batch"]
    curve: Float[np.ndarray, " points"]
    """The in-loop accuracy summed over the images, through the finished stages."""
    lead: Float[np.ndarray, " batch"] | None = None
    """The wrong classes' mean lead at the candidate, if the attack selects."""
    targets: Int[np.ndarray, "batch ranks"] | None = None
    """The most likely wrong classes at the clean image, if the attack selects."""
    velocity: Float[np.ndarray, "batch h w c"] | None = None
    """What one stage of a relay hands to the next, besides the best candidate."""
    projected: Bool[np.ndarray, " batch"] | None = None
    """Whether a user's attack returned an image beyond the budget or [0, 1]."""
    spent: Spent = dataclasses.field(default_factory=Spent)
    stage: int = 0
    search: SearchState | None = None
    """The current stage's state, of the images that were not broken when it began. Up to date only when saved."""
