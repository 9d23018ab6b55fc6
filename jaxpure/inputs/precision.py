"""Choosing the precision of the score network for each kind of work."""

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
"""The kinds of work that run in float16 on a GPU without bfloat16, such as a T4 or V100."""
_RISKS = {
    "shared injection": "the injection experiment with shared noise. A perturbation of size 1e-4 changes a pixel by "
    "2e-6, far less than the network's rounding error, so the gain R will measure rounding and can be tens of times "
    "too large. Use --precision float32 or --method tangent",
    "shared trajectory": "the trajectory experiment with shared noise. The two chains end close together, so the "
    "network's rounding error can be a visible part of the gap between them. Use --precision float32",
    "derivatives": "derivatives, because tangents and gradients underflow. Use --precision bfloat16 or float32",
}


def too_coarse(precision: str, work: str) -> str | None:
    """Return a warning if the precision is too low for that kind of work, and otherwise None."""
    if work in _RISKS and precision not in ("float32", _ON_ACCELERATORS[work]):
        return f"{precision} is too coarse for {_RISKS[work]}."
    return None


def _automatic(work: str, fastest: str) -> str:
    return {"bfloat16": _ON_ACCELERATORS, "float16": _WITH_FLOAT16_ALONE}.get(fastest, {}).get(work, "float32")


def resolve(requested: str, work: str, platform: str, architecture: str | None = None) -> str:
    """Choose the network's precision for one kind of work, and warn if the user requests one that is too low.

    The GPU's `architecture` defaults to that of the local device. A process that must not start JAX passes it in.
    """
    requested = declared(InputSettings)["precision"].read(requested)
    fastest = fastest_precision(architecture or local_architecture()) if platform == "gpu" else "bfloat16"
    if requested == "auto":
        return "float32" if platform == "cpu" else _automatic(work, fastest)
    if requested == "bfloat16" != fastest:
        _log.warning(
            "This GPU only emulates bfloat16, so the run has the rounding error of bfloat16 without its gain in speed."
        )
    if warning := too_coarse(requested, work):
        _log.warning("%s", warning)
    return requested
