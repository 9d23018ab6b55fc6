"""Checking a classifier's mean and standard deviation, and setting them on a model."""

import math
from collections.abc import Sequence

from jaxpure.checkpoints.model import Model
from jaxpure.errors import InputError


def per_channel(statistic: str, values: Sequence[float], channels: int, place: str = "") -> tuple[float, ...]:
    """Check a classifier's "mean" or "std", and return one value per channel. `place` names its source in errors."""
    lowest = math.ulp(0) if statistic == "std" else 0
    if len(values) not in (1, 3) or not all(lowest <= value <= 1 for value in values):
        wanted = "one value or three values on the [0, 1] pixel scale" + ", and above 0" * (statistic == "std")
        raise InputError(f"The {statistic}{place} must be {wanted}, not {tuple(values)}.")
    if len(values) > channels:
        raise InputError(
            f"The {statistic}{place} must be a single value for a one-channel classifier, not {tuple(values)}."
        )
    return tuple(map(float, values)) * (channels // len(values))


def with_statistic(model: Model, statistic: str, values: Sequence[float], place: str = "") -> Model:
    """The classifier with that "mean" or "std"."""
    assert model.mean is not None
    return model.with_known(statistic, **{statistic: per_channel(statistic, values, len(model.mean), place)})
