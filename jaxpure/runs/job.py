"""Jobs, which are work on many images divided into chunks, and the loop that runs them for commands and for Python."""

import abc
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from jaxpure.activity import doing
from jaxpure.devices.memory import fitting_batch, halvings, with_first_that_fits
from jaxpure.devices.stopping import saving_before_a_stop, stop_if_requested
from jaxpure.protocols import Progress
from jaxpure.runs.records import Records

_log = logging.getLogger("jaxpure")

Done = Mapping[str, set[int]]
"""The finished rows of each measurement. A row is the index of an image among the job's images."""

Begin = Callable[[int], Progress]
"""A function that takes the total work to come, and returns the function that progress is reported to."""


class Chunk(Protocol):
    """A piece of a job that is stored atomically."""

    @property
    def rows(self) -> range:
        """The rows of the chunk's images."""

    @property
    def measurements(self) -> Sequence[str]:
        """The names of the measurements that the chunk finishes for those rows."""

    @property
    def work(self) -> int:
        """The amount of progress that the chunk reports in total. Each host gets an equal share of a job's work."""


class ChunkResult(NamedTuple):
    """A chunk's records and its cost.

    `evaluations` counts the calls of the score network. `order` sorts the records of chunks that begin at the same row.
    """

    records: Records
    evaluations: int
    order: int = 0


class Estimate(NamedTuple):
    """The estimated cost of some chunks on this host, excluding compilation. `memory` is in bytes per device."""

    evaluations: int
    memory: int
    seconds: float

    @classmethod
    def of_all(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """The cost of running several jobs one after the other."""
        evaluations, memory, seconds = zip(*estimates, strict=True)
        return cls(sum(evaluations), max(memory), sum(seconds))


_Chunk = TypeVar("_Chunk", bound=Chunk)


class Job(abc.ABC, Generic[_Chunk]):
    """Work on `images` images, with `batch` states at a time on each device. `run_chunks` may lower `batch`."""

    images: int
    batch: int

    @abc.abstractmethod
    def plan(self, done: Done) -> list[_Chunk]:
        """Return the chunks for the work that is not yet `done`."""

    @abc.abstractmethod
    def memory(self, chunks: list[_Chunk]) -> int:
        """Compile each kind of program, and return the most memory that any of them needs on a device, in bytes."""

    @abc.abstractmethod
    def estimate(self, chunks: list[_Chunk]) -> Estimate:
        """Time a few steps of each kind of program, and extrapolate to the cost of the chunks."""

    @abc.abstractmethod
    def run_chunk(self, chunk: _Chunk, progress: Progress) -> ChunkResult:
        """Compute one chunk."""

    @doing("Finding the batch size that fits in device memory")
    def fit_batch(self) -> None:
        """Choose the batch size that fills the device. Finished work is ignored, so a resumed run gets the same."""

        def needed(batch: int) -> int:
            _log.warning(
                "Compiling with a batch size of %d to find what fits in memory. Set --batch to skip this.", batch
            )
            self.batch = batch
            return self.memory(self.plan({}))

        self.batch = fitting_batch(needed, self.batch)

    def prepare(self, chunks: list[_Chunk]) -> None:
        """Prepare whatever the chunks of several hosts share, before any of them runs."""


def stretches(images: Mapping[str, int], done: Done) -> Iterator[tuple[list[str], range]]:
    """Yield each range of consecutive rows that lack the same measurements, after the names of those measurements.

    `images` gives the number of images that each measurement needs.
    """

    def lacking(row: int) -> list[str]:
        return [name for name, count in images.items() if row < count and row not in done.get(name, ())]

    for needed, group in itertools.groupby(range(max(images.values())), lacking):
        if needed:
            rows = list(group)
            yield needed, range(rows[0], rows[-1] + 1)


def _stopping_within(chunk: Chunk, progress: Progress) -> Progress:
    """Wrap `progress` so that each report also honours a request to stop, unless the chunk is about to be stored."""
    left = chunk.work

    def report(work: int) -> None:
        nonlocal left
        progress(work)
        left -= work
        if left > 0:
            stop_if_requested()

    return report


def run_chunks(
    job: Job[_Chunk],
    chunks: list[_Chunk],
    done: Done,
    store: Callable[[_Chunk, ChunkResult, float], None],
    begin: Begin = lambda work: lambda finished: None,
) -> None:
    """Run `chunks`, which cover all the work that is not `done`, and `store` each result with its time in seconds.

    If the device runs out of memory, the remaining work is planned again with half the batch size.
    """
    finished, first_batch = {name: set(rows) for name, rows in done.items()}, job.batch

    def run_rest(batch: int) -> None:
        job.batch = batch
        rest = chunks if batch == first_batch else job.plan(finished)
        progress = begin(sum(chunk.work for chunk in rest))
        for chunk in rest:
            stop_if_requested()
            started = time.perf_counter()
            result = job.run_chunk(chunk, _stopping_within(chunk, progress))
            with saving_before_a_stop():
                store(chunk, result, time.perf_counter() - started)
            for name in chunk.measurements:
                finished.setdefault(name, set()).update(chunk.rows)

    with_first_that_fits(run_rest, halvings(first_batch))
