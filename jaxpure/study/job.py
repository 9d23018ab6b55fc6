"""A study as a job. A chunk is one computation on a batch of images."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import jax
import numpy as np

from jaxpure.activity import doing
from jaxpure.devices import hosts
from jaxpure.devices.memory import halvings, with_first_that_fits
from jaxpure.devices.sharding import padded_to
from jaxpure.diffusion.lanes import NonFiniteError
from jaxpure.errors import RunError
from jaxpure.inputs.opening import Inputs
from jaxpure.models.adapters import logits_all
from jaxpure.protocols import HasGuideCost, Progress
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.runs.job import ChunkResult, Done, Estimate, Job
from jaxpure.runs.records import joined
from jaxpure.study.attacked import AttackedImages
from jaxpure.study.computations import Computation, Networks
from jaxpure.study.experiments import Batch
from jaxpure.study.plan import StudyChunk, plan
from jaxpure.study.settings import Study

_PICTURED_IMAGES = 3


def _program(computation: Computation) -> tuple[type, str]:
    return type(computation), computation.precision


class StudyJob(Job[StudyChunk]):
    """The study's experiments on the inputs' one chain. Attacked images are kept in the run folder `out`."""

    def __init__(self, study: Study, inputs: Inputs, out: Path) -> None:
        self.study, self.data, self.logits = study, inputs.data, inputs.logits
        self.precisions, self.scores = inputs.precisions, inputs.scores
        self.images, self.batch = len(inputs.data), inputs.batch
        self.attacked = AttackedImages(out, study, inputs.logits, inputs.data) if study.attacks else None
        (chain,) = inputs.purifiers.values()
        self.guide = guide = cast(DiffusionPurifier, chain).sampler.guide
        self._passes_per_step = 1 + (guide.calls_per_step()[0] if isinstance(guide, HasGuideCost) else 0)

    def _networks(self, computation: Computation) -> Networks:
        return Networks(self.scores[computation.precision], self.logits, self.guide)

    def plan(self, done: Done) -> list[StudyChunk]:
        return plan(self.study, self.precisions, done, self.batch)

    def _fullest_of_each(self, chunks: list[StudyChunk]) -> Iterator[tuple[Computation, Networks, np.ndarray]]:
        """For each program, the computation with the most states at once, with its networks and a full batch."""
        by_states = sorted(chunks, key=lambda chunk: chunk.width * chunk.computation.lanes)
        for chunk in {_program(chunk.computation): chunk for chunk in by_states}.values():
            images = self.data[np.arange(chunk.width) % self.images].floats()
            yield chunk.computation, self._networks(chunk.computation), images

    def memory(self, chunks: list[StudyChunk]) -> int:
        needs = [each.memory(networks, images) for each, networks, images in self._fullest_of_each(chunks)]
        if self.attacked and (widths := [chunk.width for chunk in chunks if chunk.computation.attacks]):
            needs.append(self.attacked.memory(max(widths)))
        return max(needs, default=0)

    def estimate(self, chunks: list[StudyChunk]) -> Estimate:
        per_evaluation = {
            _program(each): each.time_few_steps(networks, images)
            for each, networks, images in self._fullest_of_each(chunks)
        }
        seconds = sum(chunk.evaluations * per_evaluation[_program(chunk.computation)] for chunk in chunks)
        return Estimate(
            self._passes_per_step * sum(chunk.evaluations for chunk in chunks), self.memory(chunks), seconds
        )

    def prepare(self, chunks: list[StudyChunk]) -> None:
        """With several hosts, run all attacks first, because two hosts may need the same attacked image."""
        if not self.attacked:
            return
        self.attacked.find_files()
        if jax.process_count() == 1:
            return
        rows = sorted({row for chunk in chunks if chunk.computation.attacks for row in chunk.rows})
        attacked, devices = self.attacked, jax.local_device_count()
        size = self.batch * devices
        own = hosts.own_share([rows[start : start + size] for start in range(0, len(rows), size)], len)

        def attack(batch: int) -> None:
            for share in own:
                for start in range(share[0], share[-1] + 1, batch * devices):
                    attacked.at(range(start, min(start + batch * devices, share[-1] + 1)))

        with_first_that_fits(attack, halvings(self.batch), "attacks on {} images at a time".format)
        hosts.meet(attacked.store.folder)
        self.attacked.find_files()

    def run_chunk(self, chunk: StudyChunk, progress: Progress) -> ChunkResult:
        names = " and ".join(dict.fromkeys(each.experiment for each in chunk.computation.measurements))
        with padded_to(chunk.width), doing(f"Running the chains of {names}", compiles=f"the chains of {names}"):
            return self._measure(chunk, progress)

    def _measure(self, chunk: StudyChunk, progress: Progress) -> ChunkResult:
        computation, rows = chunk.computation, chunk.rows
        data = self.data[rows.start : rows.stop]
        sources = {"clean": data.floats()}
        if computation.attacks:
            assert self.attacked
            sources["attacked"] = self.attacked.at(rows)
        logits = functools.partial(logits_all, self.logits, names=data.ids) if self.logits else None
        batch = Batch(data.ids, sources, data.labels, logits, examples=max(0, _PICTURED_IMAGES - rows.start))
        made: list[int] = []

        def count(evaluations: int) -> None:
            made.append(evaluations)
            progress(evaluations)

        try:
            results = list(computation.run(self._networks(computation), batch, count))
        except NonFiniteError as error:
            raise RunError(
                f"The state of image {data.ids[error.row]} is not finite after the step from t = {error.t}, "
                f"in {computation.precision}. No results were stored for the batch that holds this image."
            ) from None
        if spared := chunk.work - sum(made):
            progress(spared)
        return ChunkResult(joined(results), self._passes_per_step * sum(made) * chunk.width // len(rows))
