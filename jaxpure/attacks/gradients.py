"""Gradient modes: what the attacker runs and differentiates in place of the real defence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.settings import AttackSettings
from jaxpure.protocols import HasAdjoint, HasSurrogate, Logits
from jaxpure.purifiers.baselines import Identity


class GradientMode(NamedTuple):
    """`view(purify, logits, settings)` is the defence as the attacker sees it."""

    summary: str
    view: Callable[[Any, Logits, AttackSettings], Defence]
    needs: type | None = None
    """The protocol that a purifier must follow."""
    adaptive: bool = True
    """Whether the attacker runs the purifier."""
    differentiates_purifier: bool = True
    keeps_states: bool = False
    """Whether a loss on the chain's states can be differentiated."""


GRADIENTS = {
    "exact": GradientMode(
        "Backpropagation through the purifier, recomputing each step",
        lambda purify, logits, settings: Defence(purify, logits),
        keeps_states=True,
    ),
    "classifier": GradientMode(
        "Not adaptive: the attack sees the classifier alone",
        lambda purify, logits, settings: Defence(Identity(), logits),
        adaptive=False,
        differentiates_purifier=False,
    ),
    "bpda": GradientMode(
        "The real purifier forward, and the identity backward",
        lambda purify, logits, settings: Defence(purify, logits, bpda=True),
        differentiates_purifier=False,
    ),
    "surrogate": GradientMode(
        "The exact gradient of a chain with longer steps",
        lambda purify, logits, settings: Defence(purify.surrogate(settings.surrogate), logits),
        needs=HasSurrogate,
        keeps_states=True,
    ),
    "adjoint": GradientMode(
        "The adjoint method: constant memory, but not exact",
        lambda purify, logits, settings: Defence(purify.adjoint(), logits),
        needs=HasAdjoint,
    ),
}
