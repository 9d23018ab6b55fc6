"""The computations behind a study's measurements: what each costs, and running it on one batch of images."""

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.contracts.outputs import require_finite
from jaxpure.devices.sharding import Sharded
from jaxpure.diffusion.lanes import run_segment, run_tree, segment_at
from jaxpure.diffusion.noise import image_keys, norms
from jaxpure.diffusion.packing import pack
from jaxpure.diffusion.sampler import Anchor, Sampler
from jaxpure.diffusion.step import stack
from jaxpure.diffusion.sweeps import StoredChain, sweep_evaluations, sweep_program
from jaxpure.diffusion.tree import Tree
from jaxpure.protocols import Logits, Progress, Score
from jaxpure.runs.records import Records, image_table
from jaxpure.study import experiments
from jaxpure.study.chains import sampler_at
from jaxpure.study.experiments import Batch, Reader
from jaxpure.study.gain_records import sensitivity_records
from jaxpure.study.gains import entries_at, gains, gains_evaluations, tangent_ratios
from jaxpure.study.measurements import Measurement
from jaxpure.study.settings import Study
from jaxpure.study.spectrum import band_energies

# A killed run loses its current chunk. This many scan steps take a few minutes at the default batch.
_CPU_CHUNK_STEPS = 600
_ACCELERATOR_CHUNK_STEPS = 4000


class Networks(NamedTuple):
    """The score model at a computation's precision, the classifier, and the `guide` to pass to `sampler_at`."""

    score: Score
    logits: Logits | None
    guide: Any


class Computation(abc.ABC):
    """Measurements that run together, on `images` images at a time per device, at `evaluations` per image.

    `available` is the total number of images that each device has to process.
    """

    lanes = 1
    """The number of one image's states that the network processes at once."""
    _programs: tuple[Sharded, ...]
    """The main compiled programs. All take the same arguments, and the first is the one that is timed."""

    def __init__(
        self, study: Study, measurements: Sequence[Measurement], precision: str, batch: int, available: int
    ) -> None:
        self.study, self.measurements, self.precision = study, measurements, precision
        self.images = min(batch, available)

    @property
    def attacks(self) -> bool:
        """Whether the batch must hold attacked images."""
        return any(measurement.attacks for measurement in self.measurements)

    @property
    @abc.abstractmethod
    def evaluations(self) -> int:
        """The network evaluations per image, which is an upper bound if images may stop early."""

    @abc.abstractmethod
    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        """Measure one batch."""

    @abc.abstractmethod
    def _few_steps(self, networks: Networks, images: np.ndarray) -> tuple[tuple[Any, ...], int]:
        """The arguments for a short call of the programs, and the network evaluations per image that it makes."""

    def memory(self, networks: Networks, images: np.ndarray) -> int:
        """Compile the main programs, and return the most bytes that one of them needs on a device."""
        arguments, _ = self._few_steps(networks, images)
        return max(program.memory(*arguments) for program in self._programs)

    def time_few_steps(self, networks: Networks, images: np.ndarray) -> float:
        """Measure the seconds per network evaluation, after one call that warms up and may donate its arguments."""
        program = self._programs[0]
        program.timed(*self._few_steps(networks, images)[0])
        arguments, evaluations = jax.block_until_ready(self._few_steps(networks, images))
        return program.timed(*arguments)[1] / (evaluations * len(images))


class TreeComputation(Computation):
    """The computation of trajectory, injection by differences, horizon and damping, as one tree of chains."""

    _programs = (run_segment,)

    def __init__(
        self, study: Study, measurements: Sequence[Measurement], precision: str, batch: int, available: int
    ) -> None:
        super().__init__(study, measurements, precision, batch, available)
        tree = Tree()
        self.readers = [
            self._add_chains(tree, measurement, h)
            for measurement in measurements
            for h in study.experiments[measurement.experiment].horizons
        ]
        scan_steps = _CPU_CHUNK_STEPS if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_STEPS
        lanes_for_short_chunks = min(batch, 1 << (tree.steps // scan_steps).bit_length())
        lanes_to_fill_the_batch = batch // available
        lanes = 1 if measurements[0].single_lane else max(lanes_for_short_chunks, lanes_to_fill_the_batch)
        self.packing = pack(tree, lanes)
        self.lanes = self.packing.lanes
        self.images = min(available, batch // self.lanes)

    def _add_chains(self, tree: Tree, measurement: Measurement, horizon: int) -> Reader:
        settings = getattr(self.study, measurement.experiment)
        common = (tree, sampler_at(self.study, horizon), measurement.coupling, [horizon])
        control = measurement.role == "control"
        if measurement.experiment == "trajectory":
            return experiments.trajectory(*common, control=control)
        if measurement.experiment == "injection":
            return experiments.injection(*common, (0.0,) if control else settings.epsilons, settings.positions)
        if measurement.experiment == "damping":
            return experiments.predictions(*common, list(itertools.product(settings.alphas, settings.steps)))
        return experiments.predictions(*common)

    def _score_and_sampler(self, networks: Networks) -> tuple[Score, Sampler]:
        """The score and one horizon's sampler. Any horizon works, since the packed steps hold all that differs."""
        return networks.score, sampler_at(self.study, self.study.first_horizon, networks.guide)

    @property
    def evaluations(self) -> int:
        return self.packing.evaluations

    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        keys = image_keys(self.study.seed, batch.ids)
        sources = jax.tree.map(jnp.asarray, dict(batch.sources))
        outcome = run_tree(*self._score_and_sampler(networks), self.packing, keys, sources, progress)
        return (read(outcome, batch) for read in self.readers)

    def _few_steps(self, networks: Networks, images: np.ndarray) -> tuple[tuple[Any, ...], int]:
        keys, slots = image_keys(0, np.arange(len(images))), jnp.zeros((self.packing.slots, *images.shape))
        table = segment_at(self.packing, 0)
        return (*self._score_and_sampler(networks), keys, slots, table), table.source.size


class _SweepComputation(Computation):
    """A computation made of derivative sweeps. Its time is estimated from the forward sweep."""

    _programs: tuple[Sharded, ...] = (sweep_program(norms, backward=False),)

    def _few_steps(self, networks: Networks, images: np.ndarray) -> tuple[tuple[Any, ...], int]:
        horizon, x = max(self.study.experiments[self.measurements[0].experiment].horizons), jnp.asarray(images)
        sampler = sampler_at(self.study, horizon, networks.guide)
        steps = sampler.steps(horizon)
        states = jnp.broadcast_to(x, (len(steps), *x.shape))
        anchor = Anchor(image_keys(0, np.arange(len(x))), x)
        chain = StoredChain(networks.score, sampler, stack(steps), anchor, states, x)
        entries = np.full(3, len(steps) - 1)
        return (chain, jnp.stack([x] * 3), entries), sweep_evaluations(len(steps), entries)


class TangentComputation(_SweepComputation):
    """The computation of injection in the limit ε → 0, by tangents."""

    @property
    def evaluations(self) -> int:
        settings, total = self.study.injection, 0
        assert settings
        for horizon in settings.horizons:
            sampler = sampler_at(self.study, horizon)
            steps = len(sampler.steps(horizon))
            total += steps + sweep_evaluations(steps, entries_at(sampler, horizon, settings.positions))
        return total

    def run(self, networks: Networks, batch: Batch, progress: Progress) -> Iterator[Records]:
        settings = self.study.injection
        assert settings
        keys, images = image_keys(self.study.seed, batch.ids), jnp.asarray(batch.sources["clean"])
        for horizon in settings.horizons:
            sampler = sampler_at(self.study, horizon, networks.guide)
            ratios = tangent_ratios(networks.score, sampler, horizon, settings.positions, keys, images, progress)
            common = {"coupling": "shared", "horizon": horizon, "epsilon": 0.0}
            rows = (
                common | {"q": q, "t": sampler.level_at(horizon, q), "gap": np.float32(0), "ratio": ratio}
                for q, ratio in zip(settings.positions, ratios, strict=True)
            )
            table = "injection" if self.measurements[0].role == "tangent" else "injection_tangent_check"
            yield {table: image_table(batch.ids, rows)}


class SensitivityComputation(_SweepComputation):
    """The computation of every gain that `study.gains` offers."""

    _programs = (*_SweepComputation._programs, sweep_program(band_energies, backward=True))

    @property
    def evaluations(self) -> int:
        s = self.study.sensitivity
        assert s
        count = functools.partial(gains_evaluations, attacked=True, margin=True, residual=s.residual)
        return sum(count(sampler_at(self.study, h), h, s.probes, s.worst_at, s.iterations) for h in s.horizons)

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
                iterations=settings.iterations,
                residual=settings.residual if settings.worst_at else None,
                attacked=jnp.asarray(batch.sources["attacked"]),
                logits=networks.logits,
                labels=batch.labels,
                sampler=sampler_at(study, horizon, networks.guide),
                progress=progress,
            )
            assert result.margin is not None
            message = "The classifier's logits or their gradient are not finite for image {} after purification."
            require_finite(result.margin.T, batch.ids, message.format)
            yield sensitivity_records(result, horizon, batch)
