"""Gradient modes: what the attacker runs and differentiates in place of the real defence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.settings import AttackSettings
from jaxpure.attacks.spsa import PROBES, RandomDifferences
from jaxpure.protocols import HasAdjoint, HasSmoothed, HasStrided, HasSurrogate, Logits
from jaxpure.purifiers.baselines import Identity
from jaxpure.threats.norms import threat_model

_LONG_STEPS = 10

View = Callable[[Any, Logits, AttackSettings], Defence]
"""`view(purify, logits, settings)` returns the defence as the attacker sees it, for one budget and EOT count."""


class GradientMode(NamedTuple):
    """A row of `GRADIENTS`."""

    summary: str
    view: View
    needs: type | None = None
    """The typing protocol that a purifier must implement for this mode."""
    applies_to: str = "diffusion chains"
    """The purifiers that implement that protocol, as an error message names them."""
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
    """A view that runs the real chain forward, and backpropagates in half as many long steps as the strided mode."""
    return Defence(purify.strided(_LONG_STEPS // 2), logits)


def _by_random_differences(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    estimator = RandomDifferences.for_each_of(settings.eot or 1, threat_model(settings.norm, settings.budget[0]))
    return Defence(purify, logits, differences=estimator)


GRADIENTS = {
    "exact": GradientMode(
        "Exact backpropagation through the purifier and the classifier",
        lambda purify, logits, settings: Defence(purify, logits),
        keeps_states=True,
    ),
    "classifier": GradientMode(
        "The gradient of the classifier alone, ignoring the purifier. This is not an adaptive attack",
        lambda purify, logits, settings: Defence(Identity(), logits),
        adaptive=False,
        differentiates_purifier=False,
    ),
    "bpda": GradientMode(
        "BPDA: runs the real purifier in the forward pass, and treats it as the identity in the backward pass",
        lambda purify, logits, settings: Defence(purify, logits, bpda=True),
        differentiates_purifier=False,
        approximate=True,
    ),
    "straight-through": GradientMode(
        "Backpropagation that treats round, floor, ceil, sign and stop_gradient as the identity",
        lambda purify, logits, settings: Defence(purify, logits, unmasked=True),
    ),
    "spsa": GradientMode(
        f"SPSA: the classifier's exact gradient, with the purifier's part estimated from {PROBES} random finite "
        "differences",
        _by_random_differences,
        differentiates_purifier=False,
    ),
    "smoothed": GradientMode(
        "For lm and scoreopt: backpropagates through each step of Adam as if it were a step of gradient descent",
        lambda purify, logits, settings: Defence(purify.smoothed(), logits),
        needs=HasSmoothed,
        applies_to="lm and scoreopt",
    ),
    "strided": GradientMode(
        f"Runs the real diffusion chain forward, and backpropagates over its states in {_LONG_STEPS} long steps per "
        "round",
        lambda purify, logits, settings: Defence(purify.strided(_LONG_STEPS), logits),
        needs=HasStrided,
        approximate=True,
    ),
    "surrogate": GradientMode(
        "The exact gradient of a cheaper surrogate: the chain with longer steps, or the purifier's published surrogate",
        lambda purify, logits, settings: Defence(purify.surrogate(settings.surrogate), logits),
        needs=HasSurrogate,
        applies_to="diffusion chains, lm and scoreopt",
        keeps_states=True,
        approximate=True,
    ),
    "adjoint": GradientMode(
        "The adjoint method, as in DiffPure: an approximate gradient of a diffusion chain in constant memory",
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
    """Return the gradient mode that a record names. Images that were attacked elsewhere count as not adaptive."""
    return GRADIENTS[{FROM_A_FILE: "classifier", RACED: "exact"}.get(name, name)]
