"""Running a study into a folder, or going on from where the folder stopped."""

import functools
import importlib.metadata
import itertools
import logging
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxpure
from jaxpure import files
from jaxpure.analysis.experiments import Batch
from jaxpure.attacks.pgd import pgd
from jaxpure.data.loading import load_data
from jaxpure.diffusion.lanes import NonFiniteError, Progress
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import RunError
from jaxpure.runs import precision
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.inputs import Loaded, check_classifier, check_score, predict_all
from jaxpure.runs.plan import Chunk, default_batch, parts_of, plan
from jaxpure.runs.study import Study

_log = logging.getLogger("jaxpure")
_EXAMPLES = 3
# Hashes stand for the sources, so a moved file is the same file. The rest changes no record.
_FREE_TO_CHANGE = ("score", "classifier", "data", "mean", "std", "image_size", "batch", "preview")


class Estimate(NamedTuple):
    """The cost of what is left of a run, on this device, without compiling and attacks."""

    evaluations: int
    memory: int
    seconds: float


def environment() -> dict[str, Any]:
    """The versions and the device in use."""
    device = jax.local_devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")}
    return {
        "versions": {"jaxpure": jaxpure.__version__, "python": platform.python_version(), **versions},
        "device": {"platform": device.platform, "kind": device.device_kind},
    }


class Run:
    """A study with its inputs loaded and checked. Nothing is written until `execute`."""

    def __init__(self, study: Study, out: Path) -> None:
        self.study, self.folder = study, RunFolder(out)
        stored = self.folder.description()
        source = load_data(study.data)
        self.data = source.select(max(e.images for e in study.experiments.values()), study.offset, study.subset_seed)
        self.score = Loaded(study.score, "score", image_size=study.image_size)
        check_score(self.score, source)
        models = {"score": self.score}
        self.logits = None
        if study.attacks:
            overrides = {"mean": study.mean, "std": study.std, "image_size": study.image_size}
            models["classifier"] = Loaded(study.classifier, "classifier", **overrides)
            check_classifier(models["classifier"], source)
            self.logits = models["classifier"].at("float32")

        works = dict.fromkeys(part.work for part in parts_of(study))
        resolved = {work: precision.resolve(study.precision, work, jax.default_backend()) for work in works}
        self.precisions: dict[str, str] = resolved | (stored["precision"] if stored else {})
        self.batch = study.batch or default_batch(source.image_size)
        self.description = {
            "settings": study.flat(),
            "precision": self.precisions,
            "inputs": {name: model.identity() for name, model in models.items()}
            | {"data": {"sha256": source.digest()}},
            "origins": {name: loaded.model.origin for name, loaded in models.items() if loaded.model},
            **environment(),
        }
        self._refuse_changes()

    def _refuse_changes(self) -> None:
        if stored := self.folder.description():
            before, now = _fixed(stored), _fixed(self.description)
            files.refuse_changes(self.folder.path, before, dict.fromkeys(before) | now)

    def remaining(self) -> list[Chunk]:
        """The chunks that the folder lacks."""
        return plan(self.study, self.precisions, self.folder.done(), self.batch)

    def estimate(self) -> Estimate:
        """Time a few steps of each kind of program, and scale up."""
        chunks, rehearsed = self.remaining(), {}
        for chunk in chunks:
            if (key := (type(chunk.job), chunk.job.precision)) not in rehearsed:
                images = self.data[: len(chunk.rows)].floats()
                rehearsed[key] = chunk.job.rehearse(self.score.at(chunk.job.precision), images)
        return Estimate(
            sum(chunk.evaluations for chunk in chunks),
            max((memory for _, memory in rehearsed.values()), default=0),
            sum(chunk.evaluations * rehearsed[type(chunk.job), chunk.job.precision][0] for chunk in chunks),
        )

    def execute(self, begin: Callable[[int], Progress]) -> None:
        """Run what is left. `begin` is given the evaluations to come, and returns where to report them."""
        with files.exclusive(self.folder.path):
            self._refuse_changes()
            self.folder.describe(self.description)
            while chunks := self.remaining():
                progress = begin(sum(chunk.evaluations for chunk in chunks))
                try:
                    for chunk in chunks:
                        self._run_chunk(chunk, progress)
                except jax.errors.JaxRuntimeError as error:
                    if "RESOURCE_EXHAUSTED" not in str(error):
                        raise
                    if self.batch == 1:
                        raise RunError("The device is out of memory even at --batch 1.") from error
                    self.batch //= 2
                    _log.warning("The device ran out of memory; going on with --batch %d.", self.batch)

    def _run_chunk(self, chunk: Chunk, progress: Progress) -> None:
        started, job, rows = time.perf_counter(), chunk.job, chunk.rows
        data = self.data[rows.start : rows.stop]
        sources = {"clean": data.floats()} | ({"attacked": self._attacked(rows)} if job.attacks else {})
        batch = Batch(
            data.ids,
            sources,
            data.labels,
            functools.partial(predict_all, self.logits) if self.logits else None,
            max(0, _EXAMPLES - rows.start),
        )
        try:
            results = list(job.run(self.score.at(job.precision), self.logits, batch, progress))
        except NonFiniteError as error:
            raise RunError(
                f"Image {data.ids[error.row]} is not finite after the step from t = {error.t}, in {job.precision}. "
                "Nothing of its chunk was stored."
            ) from None
        names = dict.fromkeys(name for records in results for name in records)
        tables = {name: pd.concat([records[name] for records in results if name in records]) for name in names}
        parts, seconds = [part.name for part in job.parts], round(time.perf_counter() - started, 2)
        self.folder.add_chunk(
            rows, tables, parts=parts, evaluations=chunk.evaluations, seconds=seconds, **environment()
        )
        self.folder.describe(self.description)

    def _attacked(self, rows: range) -> np.ndarray:
        """Each image is attacked once in a run, so all experiments and couplings see the same perturbation."""
        assert self.logits is not None
        images = self.folder.attacked(rows)
        for stored, run in itertools.groupby(rows, set(images).__contains__):
            if not stored:
                new = list(run)
                data = self.data[new[0] : new[-1] + 1]
                keys = image_keys(self.study.seed, data.ids)
                made = pgd(
                    self.logits, jnp.asarray(data.floats()), data.require_labels(), keys, **vars(self.study.attack)
                )
                self.folder.add_attacked(range(new[0], new[-1] + 1), np.asarray(made))
                images |= zip(new, np.asarray(made), strict=True)
        return np.stack([images[row] for row in rows])


def _fixed(description: dict[str, Any]) -> dict[str, Any]:
    """What may not change while a run goes on. Image counts may: they only say how far to go."""
    settings = description["settings"].items()
    fixed = {key: value for key, value in settings if key not in _FREE_TO_CHANGE and not key.endswith("images")}
    for name, identity in description["inputs"].items():
        fixed |= {f"{name} {key}": value[:12] if key == "sha256" else value for key, value in identity.items()}
    return fixed
