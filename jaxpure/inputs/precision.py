"""Which precision each kind of work runs in."""

import logging

from jaxpure.devices.architectures import fastest_precision, local_architecture
from jaxpure.inputs.settings import InputSettings
from jaxpure.settings import declared

_log = logging.getLogger("jaxpure")

_ON_ACCELERATORS = {
    "chains": "bfloat16",
    "derivatives": "bfloat16",
    "shared trajectory": "float32",
    "shared injection": "float32",
}
_WITH_FLOAT16_ALONE = {"chains": "float16"}
"""The work that a GPU without bfloat16, such as a T4 or V100, runs in less than float32."""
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


def _automatic(work: str, fastest: str) -> str:
    return {"bfloat16": _ON_ACCELERATORS, "float16": _WITH_FLOAT16_ALONE}.get(fastest, {}).get(work, "float32")


def resolve(requested: str, work: str, platform: str, architecture: str | None = None) -> str:
    """The network's precision for one kind of work, with a warning if the user forces too little.

    A GPU's `architecture` is by default the local device's. A process that must not start JAX gives it.
    """
    requested = declared(InputSettings)["precision"].read(requested)
    fastest = fastest_precision(architecture or local_architecture()) if platform == "gpu" else "bfloat16"
    if requested == "auto":
        return "float32" if platform == "cpu" else _automatic(work, fastest)
    if requested == "bfloat16" != fastest:
        _log.warning("This GPU only emulates bfloat16, which then has its rounding without its speed.")
    if warning := too_coarse(requested, work):
        _log.warning("%s", warning)
    return requested
