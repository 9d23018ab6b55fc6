"""Threat models by the name of their norm. Settings read this table, so it imports no JAX."""

import math
import pkgutil
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jaxpure.threats.base import ThreatModel


class Norm(NamedTuple):
    """A row of `NORMS`."""

    title: str
    summary: str
    threat_model: str
    """The subclass of `ThreatModel`, as module:name."""
    budget: float
    """The default budget."""
    limit: float = math.inf
    """A budget or a step must be below this."""
    beyond_limit: str = ""
    """The end of the error message for a budget or a step at or above `limit`, with {size} for its value."""
    can_span_all_images: bool = True
    """Whether some budget lets an attacker turn any image into any other."""


NORMS = {
    "linf": Norm(
        "L∞",
        "The L∞ norm: the largest change to any pixel value",
        "jaxpure.threats.linf:LinfBall",
        8 / 255,
        limit=1,
        beyond_limit="spans the whole pixel range [0, 1]. Did you mean {size:g}/255?",
    ),
    "l2": Norm("L2", "The L2 norm: the Euclidean length of the perturbation", "jaxpure.threats.l2:L2Ball", 0.5),
    "l1": Norm(
        "L1", "The L1 norm: the sum of the absolute changes to all pixel values", "jaxpure.threats.l1:L1Ball", 12.0
    ),
    "flow": Norm(
        "Flow",
        "A spatial warp: the largest displacement of any pixel, in coordinates in which the image spans [-1, 1]",
        "jaxpure.threats.flow:BoundedFlow",
        0.05,
        limit=1,
        beyond_limit="is half the image or more. The image spans [-1, 1], so one pixel of a 32-pixel side is 1/16.",
        can_span_all_images=False,
    ),
    "lpips": Norm(
        "LPIPS",
        "The LPIPS perceptual distance (Zhang et al. 2018), computed with VGG-16",
        "jaxpure.threats.lpips:LPIPSBall",
        0.05,
        limit=1,
        beyond_limit="is more than the distance between unrelated images. The usual budget is 0.05.",
    ),
}
USUAL_NORMS = ("linf", "l2")
"""The norms that every attack, every protocol and the rounding to 8 bits are defined for."""


def threat_model(norm: str, budget: float, *, quantized: bool = False) -> "ThreatModel":
    """Build the threat model of that norm and budget."""
    return pkgutil.resolve_name(NORMS[norm].threat_model).within(budget, norm, quantized)
