"""Runs, which are jobs that are stored in a folder. A run resumes where it stopped, on any number of hosts."""

from typing import Any

from jaxpure.activity import doing
from jaxpure.devices import hosts
from jaxpure.devices.memory import halvings, with_first_that_fits
from jaxpure.runs.description import RunDescription
from jaxpure.runs.folder import RunFolder, Totals
from jaxpure.runs.job import Begin, Chunk, ChunkResult, Done, Estimate, Job, run_chunks
from jaxpure.runs.older_formats import SELECTION_AT_FIRST


class Run:
    """A job whose inputs are checked against its folder's description. Nothing is written until `execute`."""

    def __init__(self, job: Job[Any], folder: RunFolder, description: RunDescription) -> None:
        self.job, self.folder = job, folder
        self.description = description.continuing(folder.path, folder.description())
        self._totals = Totals(0, 0.0)
        if description.settings["batch"] is None and self.remaining():
            job.fit_batch()

    def remaining(self) -> list[Any]:
        """The chunks that the folder does not have yet."""
        return self.job.plan(self.folder.done())

    @doing("Timing a few steps", compiles="a few steps, to time them")
    def estimate(self) -> Estimate:
        """Estimate the cost of the remaining chunks, at the batch size that `execute` would end up using."""

        def estimate_at(batch: int) -> Estimate:
            self.job.batch = batch
            return self.job.estimate(self.remaining())

        return with_first_that_fits(estimate_at, halvings(self.job.batch))

    @doing("Planning and storing the work")
    def execute(self, begin: Begin) -> None:
        """Run the remaining chunks, and store each."""
        with hosts.exclusive(self.folder.path):
            # Another process may have written to the folder since it was first read.
            self.description = self.description.continuing(self.folder.path, self.folder.description())
            if hosts.leads():
                self.folder.set_aside_damage()
            self._describe()
            hosts.meet(self.folder.path)
            self.job.batch = min(hosts.exchanged(self.job.batch))
            everyones = self.remaining()
            hosts.meet()
            self.job.prepare(everyones)
            own = hosts.own_share(everyones, lambda chunk: chunk.work)
            run_chunks(self.job, own, self._all_but(own, everyones), self._store, begin)
            hosts.meet(self.folder.path)
            self._describe()

    def _all_but(self, own: list[Chunk], everyones: list[Chunk]) -> Done:
        """Count the rows outside this host's share as done, so that a new plan never includes another host's rows."""
        done = self.folder.done()
        done |= {name: set(range(self.job.images)) for chunk in everyones for name in chunk.measurements}
        for chunk in own:
            for name in chunk.measurements:
                done[name] -= set(chunk.rows)
        return done

    def _store(self, chunk: Chunk, result: ChunkResult, seconds: float) -> None:
        selection = {key: value for key, value in self.description.settings.items() if key in SELECTION_AT_FIRST}
        self.folder.add_chunk(chunk, result, seconds, {"selection": selection, **self.description.environment})
        self._totals = Totals(self._totals.evaluations + result.evaluations, self._totals.seconds + round(seconds, 2))
        if hosts.leads():  # The other hosts' chunks are added at the end.
            self.folder.update_totals(self.description.as_json(), self._totals)

    def _describe(self) -> None:
        if hosts.leads():
            self._totals = self.folder.describe(self.description.as_json())
