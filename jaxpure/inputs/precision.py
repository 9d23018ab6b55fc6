"""Which precision each kind of work runs in."""

import logging

from jaxpure.inputs.settings import InputSettings
from jaxpure.settings import declared

_log = logging.getLogger("jaxpure")

_ON_ACCELERATORS = {
    "chains": "bfloat16",
    "derivatives": "bfloat16",
    "shared trajectory": "float32",
    "shared injection": "float32",
}
_RISKS = {
    "shared injection": "under shared noise an ε of 1e-4 moves a pixel by 2e-6, far below the network's rounding, "
    "so R will measure rounding and can be tens of times too large. Use float32, or --method tangent",
    "shared trajectory": "under shared noise the pair ends close together, and the network's rounding can be a "
    "visible part of that gap. Use float32",
    "derivatives": "tangents and gradients underflow in it. Use bfloat16 or float32",
}


def too_coarse(precision: str, work: str) -> str | None:
    """A warning for a user who forces too little precision on a kind of work, or None."""
    if work in _RISKS and precision not in ("float32", _ON_ACCELERATORS[work]):
        return f"{precision} is too coarse for {work}: {_RISKS[work]}."
    return None


def resolve(requested: str, work: str, platform: str) -> str:
    """The network's precision for one kind of work, with a warning if the user forces too little."""
    requested = declared(InputSettings)["precision"].read(requested)
    if requested == "auto":
        return "float32" if platform == "cpu" else _ON_ACCELERATORS[work]
    if warning := too_coarse(requested, work):
        _log.warning("%s", warning)
    return requested
