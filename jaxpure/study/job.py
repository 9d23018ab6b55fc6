"""A study as a job. A chunk is one computation on a batch of images."""

import dataclasses
import functools
from typing import Any

import jax

from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.lanes import NonFiniteError
from jaxpure.errors import RunError
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits, Progress, Score
from jaxpure.runs import hosts
from jaxpure.runs.job import ChunkResult, Done, Estimate, Job
from jaxpure.runs.records import joined
from jaxpure.study.attacked import AttackedImages
from jaxpure.study.computations import Computation, Networks
from jaxpure.study.experiments import Batch
from jaxpure.study.plan import StudyChunk, plan
from jaxpure.study.settings import Study

_PICTURED_IMAGES = 3


@dataclasses.dataclass(kw_only=True)
class StudyJob(Job[StudyChunk]):
    """`precisions` is by kind of work, and `scores` by precision. `guide` is the trained network of the chain's guide.

    `logits` and `attacked` are there if the study attacks.
    """

    study: Study
    data: Dataset
    precisions: dict[str, str]
    scores: dict[str, Score]
    guide: Any
    logits: Logits | None
    attacked: AttackedImages | None
    batch: int

    def __post_init__(self) -> None:
        self.images = len(self.data)

    def _networks(self, computation: Computation) -> Networks:
        return Networks(self.scores[computation.precision], self.logits, self.guide)

    def plan(self, done: Done) -> list[StudyChunk]:
        return plan(self.study, self.precisions, done, self.batch)

    def estimate(self, chunks: list[StudyChunk]) -> Estimate:
        seconds_per_evaluation: dict[tuple[type, str], float] = {}
        memory, seconds = 0, 0.0
        for chunk in chunks:
            computation = chunk.computation
            program = (type(computation), computation.precision)
            if program not in seconds_per_evaluation:
                images = self.data[: len(chunk.rows)].floats()
                seconds_per_evaluation[program], needed = computation.time_few_steps(
                    self._networks(computation), images
                )
                memory = max(memory, needed)
            seconds += chunk.work * seconds_per_evaluation[program]
        return Estimate(sum(chunk.evaluations for chunk in chunks), memory, seconds)

    def prepare(self, chunks: list[StudyChunk]) -> None:
        """Two hosts may need one attacked image, so with several, all attacks come first."""
        if not self.attacked:
            return
        self.attacked.find_files()
        if jax.process_count() == 1:
            return
        rows = sorted({row for chunk in chunks if chunk.computation.attacks for row in chunk.rows})
        size = self.batch * jax.local_device_count()
        for share in hosts.own_share([rows[start : start + size] for start in range(0, len(rows), size)]):
            self.attacked.at(range(share[0], share[-1] + 1))
        hosts.meet()
        self.attacked.find_files()

    def run_chunk(self, chunk: StudyChunk, progress: Progress) -> ChunkResult:
        computation, rows = chunk.computation, chunk.rows
        data = self.data[rows.start : rows.stop]
        sources = {"clean": data.floats()}
        if computation.attacks:
            assert self.attacked
            sources["attacked"] = self.attacked.at(rows)
        predict = functools.partial(predict_all, self.logits, names=data.ids) if self.logits else None
        batch = Batch(data.ids, sources, data.labels, predict, examples=max(0, _PICTURED_IMAGES - rows.start))
        try:
            results = list(computation.run(self._networks(computation), batch, progress))
        except NonFiniteError as error:
            raise RunError(
                f"Image {data.ids[error.row]} is not finite after the step from t = {error.t}, "
                f"in {computation.precision}. Nothing of its chunk was stored."
            ) from None
        return ChunkResult(joined(results), chunk.evaluations)
