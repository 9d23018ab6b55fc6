"""Jobs that compile all at once, each in its own process, and are then timed one at a time."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from jaxpure.checks.workload import Timer, median_seconds

Job = Callable[[Timer], Any]
"""It calls the timer once at most."""


class Outcome(NamedTuple):
    """Of the job at `position`: its result, or why there is none."""

    position: int
    result: Any = None
    problem: str | None = None


def _child(parent: Connection, position: int, job: bytes) -> None:
    os.setpgid(0, 0)  # So that the compiler's workers can be stopped with it.

    def timer(work: Callable[[], object]) -> float:
        parent.send(None)
        parent.recv()
        return median_seconds(work)

    try:
        parent.send(Outcome(position, pickle.loads(job)(timer)))
    except Exception as error:  # Whatever a device or a compiler refuses a program with.
        parent.send(Outcome(position, problem=f"{type(error).__name__}: {str(error).strip()[:2000]}"))


class _Running:
    def __init__(self, position: int, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.position, (self.pipe, theirs) = position, context.Pipe()
        self.process = context.Process(target=_child, args=(theirs, position, pickle.dumps(job)))
        self.process.start()
        theirs.close()

    def heard(self, seconds: float) -> Outcome | None:
        """None if it waits for its turn. Otherwise it is over, and has freed the device."""
        try:
            outcome = self.pipe.recv() if self.pipe.poll(seconds) else Outcome(self.position, problem="out of time")
        except (EOFError, ConnectionError):
            outcome = Outcome(self.position, problem="its process died")
        if outcome:
            self.stop()
        return outcome

    def stop(self) -> None:
        if self.process.pid and not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.pipe.close()


def in_turns(jobs: Sequence[Job], compile_seconds: float, turn_seconds: float = 120) -> Iterator[Outcome]:
    """No job is timed until every other one waits or is over. One that takes longer than it may is stopped."""
    deadline, waiting = time.monotonic() + compile_seconds, []
    running = [_Running(position, job) for position, job in enumerate(jobs)]
    try:
        for job in running:
            if outcome := job.heard(max(0, deadline - time.monotonic())):
                yield outcome
            else:
                waiting.append(job)
        for job in waiting:
            with contextlib.suppress(ConnectionError):
                job.pipe.send(None)
            yield job.heard(turn_seconds) or Outcome(job.position, problem="it asked for a second turn")
    finally:
        for job in running:
            job.stop()
