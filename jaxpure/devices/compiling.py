"""Following JAX's own events to know when it traces, lowers or compiles."""

import functools

from jaxpure.activity import activity

_EVENTS = "/jax/core/compile/"
"""JAX records each of these as a scalar when it begins, and as a duration when it ends, even by an error."""


def _begin(event: str, value: float, **_: object) -> None:
    if event.startswith(_EVENTS):
        activity.compilations += 1


def _end(event: str, duration_secs: float, **_: object) -> None:
    if event.startswith(_EVENTS) and activity.compilations > 0:
        activity.compilations -= 1
        activity.compiled_for += 0 if activity.compilations else duration_secs


@functools.cache
def follow_compilations() -> None:
    """Keep the `activity` up to date from now on."""
    import jax

    jax.monitoring.register_scalar_listener(_begin)
    jax.monitoring.register_event_duration_secs_listener(_end)
