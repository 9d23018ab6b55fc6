"""The grid of 1,000 noise levels. It imports no JAX, so that the settings can refer to it."""

from jaxpure.errors import InputError

STEPS = 1000


def check_horizon(horizon: float) -> int:
    """Return the horizon as an integer, or raise an error that explains its scale."""
    if not (1 <= horizon <= STEPS and horizon == int(horizon)):
        hint = f" For t* = {horizon:g}, write {round(horizon * STEPS)}." if 0 < horizon < 1 else ""
        raise InputError(f"A horizon is a whole number of steps from 1 to {STEPS}, not {horizon:g}.{hint}")
    return int(horizon)


def check_stride(stride: float) -> int:
    """Return the stride as an integer, or raise an error that gives its range."""
    if not (1 <= stride <= STEPS and stride == int(stride)):
        raise InputError(f"The stride is a whole number of steps from 1 to {STEPS}, not {stride:g}.")
    return int(stride)
