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
    """The end of the message for one that is not, with {size} for its value."""
    can_span_all_images: bool = True
    """Whether some budget lets an attacker turn any image into any other."""


NORMS = {
    "linf": Norm(
        "L∞",
        "The largest change of any value",
        "jaxpure.threats.linf:LinfBall",
        8 / 255,
        limit=1,
        beyond_limit="spans the whole pixel range [0, 1]. Did you mean {size:g}/255?",
    ),
    "l2": Norm("L2", "The Euclidean length of the change", "jaxpure.threats.l2:L2Ball", 0.5),
    "l1": Norm("L1", "The sum of all values' changes", "jaxpure.threats.l1:L1Ball", 12.0),
    "flow": Norm(
        "Flow",
        "The largest displacement of a warp, where the image spans [-1, 1]",
        "jaxpure.threats.flow:BoundedFlow",
        0.05,
        limit=1,
        beyond_limit="is half the image or more. The image spans [-1, 1], so one pixel of 32 is 1/16.",
        can_span_all_images=False,
    ),
    "lpips": Norm(
        "LPIPS",
        "The perceptual distance of Zhang et al. 2018, on VGG-16",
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
