"""What the process is doing, in words, for a command to say when it has been silent.

Code names its long steps with `doing`. That prints nothing, so it costs a Python call nothing either.
"""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Activity:
    """The `steps` under way, outermost first, each with its words while it runs and while it compiles.

    `compilations` counts the traces and compilations that JAX is within, and `compiled_for` has the seconds of those
    that are over. `count` is the progress meter's text.
    """

    steps: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    compilations: int = 0
    compiled_for: float = 0.0
    count: str = ""

    def __str__(self) -> str:
        # Another thread reads this, and a slice is taken at once.
        ((running, compiling),) = self.steps[-1:] or [("Working", "Compiling")]
        return compiling if self.compilations > 0 else running


activity = Activity()


@contextlib.contextmanager
def doing(step: str, *, compiles: str | None = None) -> Iterator[None]:
    """Name a block or a function, as "Running the attack". `compiles` names its program, as "the attack"."""
    activity.steps.append((step, f"Compiling {compiles}" if compiles else f"{step} (compiling)"))
    try:
        yield
    finally:
        activity.steps.pop()
