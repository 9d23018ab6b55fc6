"""Dividing a study into parts, and what is left of them into chunks."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax

from jaxpure.devices import padded_count
from jaxpure.runs.jobs import Job, Part, SensitivityJob, TangentJob, TreeJob
from jaxpure.runs.study import Study


def parts_of(study: Study) -> list[Part]:
    """Every measurement that the study asks for, null controls included."""
    parts = []
    for (name, experiment), coupling in itertools.product(study.experiments.items(), study.coupling):
        images = experiment.images
        if name == "sensitivity":
            continue
        if name == "injection" and coupling == "shared" and study.injection and study.injection.method == "tangent":
            parts.append(Part(name, coupling, "tangent", images))
            images = min(images, study.injection.check_images)
        parts.append(Part(name, coupling, "main", images))
        if name in ("trajectory", "injection"):
            parts.append(Part(name, coupling, "control", min(images, study.control_images)))
    if study.sensitivity:
        parts.append(Part("sensitivity", "shared", "main", study.sensitivity.images))
    return [part for part in parts if part.images]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A job on the images at `rows` of the run's selection; the unit that is stored and resumed."""

    job: Job
    rows: range

    @property
    def parts(self) -> list[str]:
        """The names of the parts that it finishes."""
        return [part.name for part in self.job.parts]

    @property
    def work(self) -> int:
        """Score-network evaluations per single image, summed."""
        return self.job.evaluations * len(self.rows)

    @property
    def evaluations(self) -> int:
        """The same with the images that only fill up the devices."""
        return self.job.evaluations * padded_count(len(self.rows))


def _kind(part: Part) -> type[Job]:
    return TangentJob if part.role == "tangent" else SensitivityJob if part.experiment == "sensitivity" else TreeJob


def plan(study: Study, precisions: Mapping[str, str], done: Mapping[str, set[int]], batch: int) -> list[Chunk]:
    """The chunks still to run. Parts that need the same images at one precision share a tree, and its chains."""
    groups: dict[tuple[type[Job], str, bool], list[Part]] = {}
    for part in parts_of(study):
        groups.setdefault((_kind(part), precisions[part.work], part.single_lane), []).append(part)
    chunks, devices = [], jax.local_device_count()
    for (kind, precision, _), parts in groups.items():

        def missing(row: int, parts: Sequence[Part] = parts) -> tuple[Part, ...]:
            return tuple(part for part in parts if row < part.images and row not in done.get(part.name, ()))

        for needed, run in itertools.groupby(range(max(part.images for part in parts)), missing):
            if needed:
                rows = list(run)
                rounds = math.ceil(len(rows) / devices)
                job = kind(study, needed, precision, batch, math.ceil(rounds / jax.process_count()))
                # Each device's share differs by one image at most, so at most two shapes are compiled.
                count = math.ceil(rounds / job.images)
                edges = [rows[0] + min(len(rows), devices * (rounds * index // count)) for index in range(count + 1)]
                chunks += [Chunk(job, range(*pair)) for pair in itertools.pairwise(edges)]
    return sorted(chunks, key=lambda chunk: chunk.rows.start)
