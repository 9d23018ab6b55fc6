"""The computations behind a study's parts: what each costs, and running it on one batch of images."""

import abc
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.analysis import experiments
from jaxpure.analysis.experiments import Batch, Reader, Records
from jaxpure.analysis.gain_records import sensitivity_records, tangent_records
from jaxpure.analysis.gains import entries_at, gains, gains_evaluations, tangent_ratios
from jaxpure.analysis.spectrum import band_energies
from jaxpure.devices import Spread
from jaxpure.diffusion.lanes import Progress, run_ticks, run_tree, segment_at
from jaxpure.diffusion.noise import image_keys, norms
from jaxpure.diffusion.packing import pack
from jaxpure.diffusion.sampler import Anchor, Sampler, stack
from jaxpure.diffusion.sweeps import StoredChain, sweep_evaluations, sweep_program
from jaxpure.diffusion.tree import Tree
from jaxpure.protocols import Logits, Score
from jaxpure.runs.study import Study

# A chunk is what a kill can lose. These many ticks take a few minutes at the default batch.
_CPU_CHUNK_TICKS = 600
_ACCELERATOR_CHUNK_TICKS = 4000


class Networks(NamedTuple):
    """The score model at a job's precision, the classifier, and the trained network of a purifier's guide."""

    score: Score
    logits: Logits | None
    guide: Any


@dataclasses.dataclass(frozen=True)
class Part:
    """One experiment under one coupling, on the run's first `images`. `role` is main, control or tangent."""

    experiment: str
    coupling: str
    role: str
    images: int

    @property
    def name(self) -> str:
        """The name under which chunks record it."""
        return f"{self.experiment}/{self.coupling}/{self.role}"

    @property
    def single_lane(self) -> bool:
        """A matrix library may round a row by its place in the batch, so only in one lane is 0 exactly 0."""
        return self.role == "control" and self.coupling == "shared"

    @property
    def work(self) -> str:
        """The kind of work, which decides the precision."""
        if self.experiment == "sensitivity" or self.role == "tangent":
            return "derivatives"
        if self.coupling == "shared" and self.experiment in ("trajectory", "injection"):
            return f"shared {self.experiment}"
        return "chains"


class Job(abc.ABC):
    """Parts that run together, `images` at a time on each device, for `evaluations` per image."""

    def __init__(self, study: Study, parts: Sequence[Part], precision: str, batch: int, available: int) -> None:
        self.study, self.parts, self.precision = study, parts, precision
        self.images = min(batch, available)

    @property
    def attacks(self) -> bool:
        """Whether the batch must hold attacked images."""
        return any(part.experiment != "injection" and part.role != "control" for part in self.parts)

    @property
    @abc.abstractmethod
    def evaluations(self) -> int:
        """Network passes per image."""

    @abc.abstractmethod
    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        """Measure one batch."""

    @abc.abstractmethod
    def rehearse(self, networks: Networks, images: np.ndarray) -> tuple[float, int]:
        """Compile the main program and run a few steps. Returns seconds per evaluation, and bytes of memory."""


class TreeJob(Job):
    """Trajectory, injection by differences, horizon and damping, as one tree."""

    def __init__(self, study: Study, parts: Sequence[Part], precision: str, batch: int, available: int) -> None:
        super().__init__(study, parts, precision, batch, available)
        tree = Tree()
        self.readers = [
            self._grow(tree, part, h) for part in parts for h in study.experiments[part.experiment].horizons
        ]
        ticks = _CPU_CHUNK_TICKS if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_TICKS
        lanes = min(batch, 1 << (tree.steps // ticks).bit_length())
        self.packing = pack(tree, 1 if parts[0].single_lane else max(lanes, batch // available))
        self.images = min(available, batch // self.packing.lanes)

    def _grow(self, tree: Tree, part: Part, horizon: int) -> Reader:
        settings = getattr(self.study, part.experiment)
        common = (tree, self.study.rule(horizon), part.coupling, [horizon])
        control = part.role == "control"
        if part.experiment == "trajectory":
            return experiments.trajectory(*common, control=control)
        if part.experiment == "injection":
            return experiments.injection(*common, (0.0,) if control else settings.epsilons, settings.positions)
        if part.experiment == "damping":
            return experiments.verdicts(*common, list(itertools.product(settings.alphas, settings.steps)))
        return experiments.verdicts(*common)

    def _rule(self, networks: Networks) -> tuple[Score, Sampler]:
        """What differs between the horizons' samplers is in the packed steps, so any of them runs the tree."""
        return networks.score, self.study.rule(self.study.first_horizon, networks.guide)

    @property
    def evaluations(self) -> int:
        return self.packing.evaluations

    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        keys = image_keys(self.study.seed, batch.ids)
        sources = jax.tree.map(jnp.asarray, dict(batch.sources))
        outcome = run_tree(*self._rule(networks), self.packing, keys, sources, progress)
        return (read(outcome, batch) for read in self.readers)

    def rehearse(self, networks: Networks, images: np.ndarray) -> tuple[float, int]:
        table, common = (segment_at(self.packing, 0), (*self._rule(networks), image_keys(0, np.arange(len(images)))))
        slots = jnp.zeros((self.packing.slots, *images.shape))
        memory = run_ticks.memory(*common, slots, table)
        slots = run_ticks(*common, slots, table)[0].block_until_ready()
        start = time.perf_counter()
        run_ticks(*common, slots, table)[0].block_until_ready()
        return (time.perf_counter() - start) / (table.source.size * len(images)), memory


class _SweepJob(Job):
    """A job made of derivative sweeps, whose time is that of the forward one."""

    _programs: tuple[Spread, ...] = (sweep_program(norms, backward=False),)

    def rehearse(self, networks: Networks, images: np.ndarray) -> tuple[float, int]:
        horizon, x = max(self.study.experiments[self.parts[0].experiment].horizons), jnp.asarray(images)
        rule = self.study.rule(horizon, networks.guide)
        steps = rule.steps(horizon)
        states = jnp.broadcast_to(x, (len(steps), *x.shape))
        chain = StoredChain(networks.score, rule, stack(steps), Anchor(image_keys(0, np.arange(len(x))), x), states, x)
        arguments = (chain, jnp.stack([x] * 3), np.full(3, len(steps) - 1))
        compiled = sweep_program(norms, backward=False)
        memory = max(program.memory(*arguments) for program in self._programs)
        jax.block_until_ready(compiled(*arguments))
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        return (time.perf_counter() - start) / (sweep_evaluations(len(steps), arguments[2]) * len(x)), memory


class TangentJob(_SweepJob):
    """Injection in the limit ε → 0."""

    @property
    def evaluations(self) -> int:
        rule, settings = self.study.rule, self.study.injection
        assert settings
        lengths = {horizon: len(rule(horizon).steps(horizon)) for horizon in settings.horizons}
        return sum(n + sweep_evaluations(n, entries_at(rule(h), h, settings.positions)) for h, n in lengths.items())

    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        settings = self.study.injection
        assert settings
        keys, images = image_keys(self.study.seed, batch.ids), jnp.asarray(batch.sources["clean"])
        for horizon in settings.horizons:
            rule = self.study.rule(horizon, networks.guide)
            ratios = tangent_ratios(networks.score, rule, horizon, settings.positions, keys, images, progress)
            yield tangent_records(ratios, rule, horizon, settings.positions, batch)


class SensitivityJob(_SweepJob):
    """Every gain of `analysis.gains`."""

    _programs = (*_SweepJob._programs, sweep_program(band_energies, backward=True))

    @property
    def evaluations(self) -> int:
        s = self.study.sensitivity
        assert s
        return sum(
            gains_evaluations(self.study.rule(h), h, s.probes, s.worst_at, s.lanczos, attacked=True, margin=True)
            for h in s.horizons
        )

    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        study, settings = self.study, self.study.sensitivity
        assert settings
        for horizon in settings.horizons:
            result = gains(
                networks.score,
                image_keys(study.seed, batch.ids),
                jnp.asarray(batch.sources["clean"]),
                horizon,
                probes=settings.probes,
                worst_at=settings.worst_at,
                iterations=settings.lanczos,
                attacked=jnp.asarray(batch.sources["attacked"]),
                logits=networks.logits,
                labels=batch.labels,
                sampler=study.rule(horizon, networks.guide),
                progress=progress,
            )
            yield sensitivity_records(result, horizon, batch)
