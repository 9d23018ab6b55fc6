"""What every kind of run does with its folder: refuse changed settings, resume, and go on when memory runs out."""

import abc
import importlib.metadata
import logging
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxpure
from jaxpure import files, hosts
from jaxpure.devices import out_of_memory
from jaxpure.diffusion.lanes import Progress
from jaxpure.errors import RunError
from jaxpure.models.tuning import kernels_in
from jaxpure.runs.folder import RunFolder

_log = logging.getLogger("jaxpure")

Done = Mapping[str, set[int]]
"""The finished rows of each part."""


class Estimate(NamedTuple):
    """The cost of what is left of a run on this host, without compiling. Memory is per device."""

    evaluations: int
    memory: int
    seconds: float


def environment(networks: Any) -> dict[str, Any]:
    """The versions and the devices in use, and the kernels of a pytree of networks."""
    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")}
    counts = {"count": jax.device_count(), "hosts": jax.process_count()}
    return {
        "versions": {"jaxpure": jaxpure.__version__, "python": platform.python_version(), **versions},
        "device": {"platform": device.platform, "kind": device.device_kind, **counts},
        "kernels": kernels_in(networks),
    }


class Session(abc.ABC):
    """A run with its inputs loaded and checked. Nothing is written until `execute`.

    A chunk is any object with the `rows` and the `parts` that it finishes, and the `work` that it will report.
    """

    description: dict[str, Any]
    batch: int
    rows: int
    free_to_change: tuple[str, ...] = ("score", "classifier", "data", "mean", "std", "image_size", "batch", "preview")
    """Hashes stand for the sources, so a moved file is the same file. The rest changes no record."""

    def __init__(self, out: Path) -> None:
        self.folder = RunFolder(out)
        self.stored = self.folder.description()

    @abc.abstractmethod
    def plan(self, done: Done) -> list[Any]:
        """The chunks that `done` lacks."""

    @abc.abstractmethod
    def estimate(self) -> Estimate:
        """Time a few steps of each kind of program, and scale up."""

    @abc.abstractmethod
    def run_chunk(self, chunk: Any, progress: Progress) -> None:
        """Compute and store one chunk."""

    def prepare(self, chunks: list[Any]) -> None:  # noqa: B027
        """Make what the chunks of several hosts have in common."""

    def fixed(self, description: Mapping[str, Any]) -> dict[str, Any]:
        """What may not change while a run goes on. Image counts may: they only say how far to go."""
        settings = description["settings"].items()
        fixed = {key: value for key, value in settings if key not in self.free_to_change and not key.endswith("images")}
        for name, identity in description["inputs"].items():
            if name in self.description["inputs"] and name in (self.stored or description)["inputs"]:
                fixed |= {f"{name} {key}": value[:12] if key == "sha256" else value for key, value in identity.items()}
        return fixed

    def refuse_changes(self) -> None:
        """Compare with what the folder holds now."""
        self.stored = self.folder.description()
        if self.stored:
            before, now = self.fixed(self.stored), self.fixed(self.description)
            files.refuse_changes(self.folder.path, before, dict.fromkeys(before) | now)

    def remaining(self) -> list[Any]:
        """The chunks that the folder lacks."""
        return self.plan(self.folder.done())

    def execute(self, begin: Callable[[int], Progress]) -> None:
        """Run what is left. `begin` is given the work to come, and returns where to report it."""
        with hosts.exclusive(self.folder.path):
            self.refuse_changes()
            if hosts.leads():
                self.folder.set_aside_damage()
                self.folder.describe(self.description)
            self.batch = hosts.agreed(self.batch)
            everyones = self.remaining()
            hosts.meet()
            self.prepare(everyones)
            # Rows outside this host's share count as done, so that planning again never takes another's.
            done = {part: set(range(self.rows)) for chunk in everyones for part in chunk.parts}
            done = self.folder.done() | done
            for chunk in (chunks := hosts.own_share(everyones)):
                for part in chunk.parts:
                    done[part] -= set(chunk.rows)
            while not self._run_all(chunks, done, begin(sum(chunk.work for chunk in chunks))):
                self.batch //= 2
                _log.warning("The device ran out of memory; going on with --batch %d.", self.batch)
                chunks = self.plan(done)
            hosts.meet()
            if hosts.leads():
                self.folder.describe(self.description)

    def _run_all(self, chunks: list[Any], done: Done, progress: Progress) -> bool:
        """Whether the memory sufficed."""
        try:
            for chunk in chunks:
                self.run_chunk(chunk, progress)
                for part in chunk.parts:
                    done[part].update(chunk.rows)
                if hosts.leads():
                    self.folder.describe(self.description)
        except jax.errors.JaxRuntimeError as error:
            if not out_of_memory(error):
                raise
            if self.batch == 1:
                raise RunError("The device is out of memory even at --batch 1.") from error
            return False
        return True
