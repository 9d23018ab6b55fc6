"""Gradient modes: what the attacker runs and differentiates in place of the real defence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.settings import AttackSettings
from jaxpure.attacks.spsa import PROBES, RandomDifferences
from jaxpure.protocols import HasAdjoint, HasStrided, HasSurrogate, Logits
from jaxpure.purifiers.baselines import Identity
from jaxpure.threats.norms import threat_model

_LONG_STEPS = 10

View = Callable[[Any, Logits, AttackSettings], Defence]
"""`view(purify, logits, settings)`: the defence as the attacker sees it, at the settings' one budget and EOT."""


class GradientMode(NamedTuple):
    """A row of `GRADIENTS`."""

    summary: str
    view: View
    needs: type | None = None
    """The protocol that a purifier must follow."""
    adaptive: bool = True
    """Whether the attacker runs the purifier."""
    differentiates_purifier: bool = True
    keeps_states: bool = False
    """Whether a loss on the chain's states can be differentiated."""
    approximate: bool = False
    """Whether the mode approximates the exact gradient, and so is compared with it."""


def one_step(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    """A view of the chain that removes each round's noise in one step, both forward and backward."""
    return Defence(purify.in_one_step(), logits)


def coarsely_strided(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    """A view that runs the real chain forward, and goes back in half as many long steps as the strided mode.

    Adam's steps in `lm` and `scoreopt` cannot be joined, so there this view is the exact gradient, as on a short chain.
    """
    return Defence(purify.strided(_LONG_STEPS // 2) if isinstance(purify, HasStrided) else purify, logits)


def _by_random_differences(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    estimator = RandomDifferences.for_each_of(settings.eot or 1, threat_model(settings.norm, settings.budget[0]))
    return Defence(purify, logits, differences=estimator)


GRADIENTS = {
    "exact": GradientMode(
        "Backpropagation through the purifier",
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
        approximate=True,
    ),
    "straight-through": GradientMode(
        "Backpropagation that takes round, floor, sign and stop_gradient as the identity",
        lambda purify, logits, settings: Defence(purify, logits, unmasked=True),
    ),
    "spsa": GradientMode(
        f"The classifier's gradient, pulled back through the purifier by {PROBES} random differences",
        _by_random_differences,
        differentiates_purifier=False,
    ),
    "strided": GradientMode(
        f"The real chain forward, and back over its states in {_LONG_STEPS} long steps a round",
        lambda purify, logits, settings: Defence(purify.strided(_LONG_STEPS), logits),
        needs=HasStrided,
        approximate=True,
    ),
    "surrogate": GradientMode(
        "The exact gradient of a chain with longer steps, or of the purifier's published surrogate",
        lambda purify, logits, settings: Defence(purify.surrogate(settings.surrogate), logits),
        needs=HasSurrogate,
        keeps_states=True,
        approximate=True,
    ),
    "adjoint": GradientMode(
        "The adjoint method: constant memory, but not exact",
        lambda purify, logits, settings: Defence(purify.adjoint(), logits),
        needs=HasAdjoint,
        approximate=True,
    ),
}


def gives_real_outputs(view: View) -> bool:
    """Whether a view's forward pass is that of the real defence, so that a success in it is a real one."""
    return view not in (one_step, GRADIENTS["surrogate"].view, GRADIENTS["classifier"].view)


FROM_A_FILE = "none"
"""The gradient mode that is recorded for images that were attacked elsewhere."""
RACED = "auto"
"""The gradient mode that is recorded for the auto attack, which chooses one for each image."""


def mode_named(name: str) -> GradientMode:
    """Return the mode that a record names. A file's images count as made without the run's purifier."""
    return GRADIENTS[{FROM_A_FILE: "classifier", RACED: "exact"}.get(name, name)]
