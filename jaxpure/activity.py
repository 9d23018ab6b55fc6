"""A description of the current step, which a command prints when it has had no other output for a while.

Code names its long steps with `doing`, which prints nothing itself, so calls from Python stay silent.
"""

import contextlib
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Activity:
    """The current state of the process, for progress messages.

    `steps` holds the steps in progress, outermost first, each with its text for running and its text for compiling.
    `compilations` counts JAX's traces and compilations that are in progress, and `compiled_for` is the total time of
    the finished ones, in seconds. `count` is the progress meter's text.
    """

    steps: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    compilations: int = 0
    compiled_for: float = 0.0
    count: str = ""

    def __str__(self) -> str:
        # Another thread calls this while the list changes. Taking a slice is atomic.
        ((running, compiling),) = self.steps[-1:] or [("Working", "Compiling")]
        return compiling if self.compilations > 0 else running


activity = Activity()


@contextlib.contextmanager
def doing(step: str, *, compiles: str | None = None) -> Iterator[None]:
    """Name the step that a block or a function performs, such as "Running the attack".

    `compiles` names the program that the step compiles, such as "the attack".
    """
    activity.steps.append((step, f"Compiling {compiles}" if compiles else f"{step} (compiling)"))
    try:
        yield
    finally:
        activity.steps.pop()
