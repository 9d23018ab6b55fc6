"""Dividing what is left of a study's measurements into chunks."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping

import jax

from jaxpure.devices.sharding import padded_count
from jaxpure.runs.job import Done, stretches
from jaxpure.study.computations import Computation, SensitivityComputation, TangentComputation, TreeComputation
from jaxpure.study.measurements import Measurement, measurements_of, tangents_match
from jaxpure.study.settings import Study


@dataclasses.dataclass(frozen=True)
class StudyChunk:
    """A computation on the images at `rows` of the run's selection, padded to `width` images."""

    computation: Computation
    rows: range
    width: int

    @property
    def measurements(self) -> list[str]:
        """The names of the measurements that the chunk finishes."""
        return [measurement.name for measurement in self.computation.measurements]

    @property
    def work(self) -> int:
        """The score-network evaluations for the chunk's real images."""
        return self.computation.evaluations * len(self.rows)

    @property
    def evaluations(self) -> int:
        """The score-network evaluations for the chunk's images, padding included."""
        return self.computation.evaluations * self.width


def _computation_for(measurement: Measurement) -> type[Computation]:
    if measurement.role in ("tangent", "tangent check"):
        return TangentComputation
    return SensitivityComputation if measurement.experiment == "sensitivity" else TreeComputation


def _chunks(study: Study, precisions: Mapping[str, str], done: Done, batch: int) -> list[StudyChunk]:
    """Divide the work that is not `done`. Measurements with the same images, precision and sampler share a tree."""
    groups = collections.defaultdict(list)
    for measurement in measurements_of(study):
        if measurement.role == "tangent check" and tangents_match(precisions):
            continue
        sampler, precision = study.seen_by(measurement.experiment).sampler, precisions[measurement.work]
        groups[_computation_for(measurement), precision, sampler, measurement.single_lane].append(measurement)
    chunks, devices = [], jax.local_device_count()
    for (kind, precision, *_), measurements in groups.items():
        seen = study.seen_by(measurements[0].experiment)
        for names, rows in stretches({measurement.name: measurement.images for measurement in measurements}, done):
            needed = [measurement for measurement in measurements if measurement.name in names]
            per_device = math.ceil(len(rows) / devices)
            computation = kind(seen, needed, precision, batch, math.ceil(per_device / jax.process_count()))
            count = math.ceil(per_device / computation.images)
            edges = [devices * (per_device * index // count) for index in range(count + 1)]
            # Each device's share differs by one image at most. That image costs a CPU more than a second shape does.
            least = 0 if jax.default_backend() == "cpu" else devices * math.ceil(per_device / count)
            for start, stop in itertools.pairwise(edges):
                chunks.append(
                    StudyChunk(computation, rows[start:stop], max(least, padded_count(len(rows[start:stop]))))
                )
    return chunks


def plan(study: Study, precisions: Mapping[str, str], done: Done, batch: int) -> list[StudyChunk]:
    """List the remaining chunks. A resumed run reuses the original chunks where it can, to get the same rounding."""
    whole = _chunks(study, precisions, {}, batch)
    kept = [c for c in whole if all(done.get(name, set()).isdisjoint(c.rows) for name in c.measurements)]
    covered = collections.defaultdict(set, {name: set(rows) for name, rows in done.items()})
    for chunk in kept:
        for name in chunk.measurements:
            covered[name].update(chunk.rows)
    return sorted(kept + _chunks(study, precisions, covered, batch), key=lambda chunk: chunk.rows.start)
