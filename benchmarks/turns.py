"""Jobs that compile all at once, each in its own process, and are then timed one at a time."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxpure.checks.isolation import IsolatedCall, ProcessFailed
from jaxpure.checks.workload import Timer, median_seconds

Job = Callable[[Timer], Any]
"""A job calls the timer at most once."""


class Outcome(NamedTuple):
    """The result of the job at `position`, or the reason why it has none."""

    position: int
    result: Any = None
    problem: str | None = None


def _run_job(pause: Callable[[], None], position: int, job: bytes) -> Outcome:
    os.setpgid(0, 0)  # The compiler's workers join this process group, and are killed with it.

    def timer(work: Callable[[], object]) -> float:
        pause()
        return median_seconds(work)

    try:
        return Outcome(position, pickle.loads(job)(timer))
    except Exception as error:  # A device or a compiler may refuse a program with any exception.
        return Outcome(position, problem=f"{type(error).__name__}: {str(error).strip()[:2000]}")


def _wait_for(call: IsolatedCall, position: int, seconds: float) -> Outcome | None:
    """Return None if the job waits for its turn. Otherwise the job is over, and has freed the device."""
    try:
        outcome = call.wait(seconds)
    except TimeoutError:
        outcome = Outcome(position, problem="out of time")
    except ProcessFailed:
        outcome = Outcome(position, problem="the job's process died")
    if outcome:
        call.close()
    return outcome


def in_turns(jobs: Sequence[Job], compile_seconds: float, turn_seconds: float = 120) -> Iterator[Outcome]:
    """No job is timed until every other job waits or is over. A job that exceeds its time limit is stopped."""
    deadline = time.monotonic() + compile_seconds
    calls = [IsolatedCall(_run_job, position, pickle.dumps(job), pauses=True) for position, job in enumerate(jobs)]
    waiting = []
    try:
        for position, call in enumerate(calls):
            if outcome := _wait_for(call, position, max(0, deadline - time.monotonic())):
                yield outcome
            else:
                waiting.append((position, call))
        for position, call in waiting:
            call.resume()
            yield _wait_for(call, position, turn_seconds) or Outcome(position, problem="the job called the timer twice")
    finally:
        for call in calls:
            call.close()
