"""Dividing a study into parts, and what is left of them into chunks."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence

import jax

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


def default_batch(image_size: int) -> int:
    """Enough to fill the device: 16 CIFAR images on a small CPU, 256 on an accelerator.

    An accelerator is given 256 MiB for each, twice what the deep DDPM++ needs for a float32 gradient.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        states = min(64, max(16, 4 * (os.cpu_count() or 1)))
    else:
        states = min(256, (device.memory_stats() or {}).get("bytes_limit", 2**34) // 2**28)
    return max(1, int(states * min(1, (32 / image_size) ** 2)))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A job on the images at `rows` of the run's selection; the unit that is stored and resumed."""

    job: Job
    rows: range

    @property
    def evaluations(self) -> int:
        """Score-network evaluations per single image, summed, padding included."""
        return self.job.evaluations * len(self.rows)


def _kind(part: Part) -> type[Job]:
    return TangentJob if part.role == "tangent" else SensitivityJob if part.experiment == "sensitivity" else TreeJob


def plan(study: Study, precisions: Mapping[str, str], done: Mapping[str, set[int]], batch: int) -> list[Chunk]:
    """The chunks still to run. Parts that need the same images at one precision share a tree, and its chains."""
    groups: dict[tuple[type[Job], str, bool], list[Part]] = {}
    for part in parts_of(study):
        groups.setdefault((_kind(part), precisions[part.work], part.single_lane), []).append(part)
    chunks = []
    for (kind, precision, _), parts in groups.items():

        def missing(row: int, parts: Sequence[Part] = parts) -> tuple[Part, ...]:
            return tuple(part for part in parts if row < part.images and row not in done.get(part.name, ()))

        for needed, run in itertools.groupby(range(max(part.images for part in parts)), missing):
            if needed:
                rows = list(run)
                job = kind(study, needed, precision, batch, len(rows))
                # Sizes differ by one at most, so nothing is padded and at most two shapes are compiled.
                count = math.ceil(len(rows) / job.images)
                edges = [rows[0] + len(rows) * index // count for index in range(count + 1)]
                chunks += [Chunk(job, range(*pair)) for pair in itertools.pairwise(edges)]
    return sorted(chunks, key=lambda chunk: chunk.rows.start)
