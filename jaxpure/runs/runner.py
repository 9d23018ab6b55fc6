"""Running a study into a folder, or going on from where the folder stopped."""

import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np

from jaxpure import hosts
from jaxpure.analysis.experiments import Batch, joined
from jaxpure.attacks.pgd import pgd
from jaxpure.checkpoints.purifiers import ready, trained_model
from jaxpure.devices import Spread, default_batch, replicated
from jaxpure.diffusion.lanes import NonFiniteError, Progress
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import RunError
from jaxpure.runs import precision
from jaxpure.runs.inputs import Loaded, check_classifier, predict_all, study_data
from jaxpure.runs.jobs import Networks
from jaxpure.runs.plan import Chunk, parts_of, plan
from jaxpure.runs.session import Done, Estimate, Session, environment
from jaxpure.runs.study import Study

_EXAMPLES = 3


class Run(Session):
    """The experiments of a study."""

    def __init__(self, study: Study, out: Path) -> None:
        super().__init__(out)
        self.study, self.rows = study, max(e.images for e in study.experiments.values())
        source = study_data(study)
        self.data = source.select(self.rows, study.offset, study.subset_seed)
        self.score = Loaded(study.score, "score", image_size=study.image_size)
        self.score.check_score(source.image_size, source.name)
        models = {"score": self.score}
        self.logits = None
        if study.attacks:
            overrides = {"mean": study.mean, "std": study.std, "image_size": study.image_size}
            models["classifier"] = Loaded(study.classifier, "classifier", **overrides)
            check_classifier(models["classifier"], source)
            self.logits = models["classifier"].at("float32")
        guide = trained_model(study.purifier or "", study.chain(study.first_horizon))
        self.guide, self._attack = (
            ready(guide),
            Spread(functools.partial(pgd, **vars(study.attack)), (None, 0, 0, 0), 0),
        )

        works = dict.fromkeys(part.work for part in parts_of(study))
        resolved = {work: precision.resolve(study.precision, work, jax.default_backend()) for work in works}
        self.precisions: dict[str, str] = resolved | (self.stored or {}).get("precision", {})
        self.batch = study.batch or default_batch(source.image_size)
        identities = {name: model.identity() for name, model in models.items()} | {"data": {"sha256": source.digest()}}
        scores = [self.score.at(self.precisions[work]) for work in works]
        self.environment = environment((scores, self.logits, self.guide))
        self.description = {
            "settings": study.flat(),
            "precision": self.precisions,
            "inputs": identities | ({"guide": guide.identity()} if guide else {}),
            "origins": {name: loaded.model.origin for name, loaded in models.items() if loaded.model},
            **self.environment,
        }
        self.refuse_changes()

    def _networks(self, chunk: Chunk) -> Networks:
        return Networks(self.score.at(chunk.job.precision), self.logits, self.guide)

    def plan(self, done: Done) -> list[Chunk]:
        return plan(self.study, self.precisions, done, self.batch)

    def estimate(self) -> Estimate:
        chunks, rehearsed = self.remaining(), {}
        for chunk in chunks:
            if (key := (type(chunk.job), chunk.job.precision)) not in rehearsed:
                rehearsed[key] = chunk.job.rehearse(self._networks(chunk), self.data[: len(chunk.rows)].floats())
        return Estimate(
            sum(chunk.evaluations for chunk in chunks),
            max((memory for _, memory in rehearsed.values()), default=0),
            sum(chunk.work * rehearsed[type(chunk.job), chunk.job.precision][0] for chunk in chunks),
        )

    def prepare(self, chunks: list[Chunk]) -> None:
        """Two hosts may need one attacked image, so with several, all attacks come first."""
        if jax.process_count() > 1:
            rows = sorted({row for chunk in chunks if chunk.job.attacks for row in chunk.rows})
            size = self.batch * jax.local_device_count()
            for start in hosts.own_share(range(0, len(rows), size)):
                self._attacked(range(rows[start], rows[start : start + size][-1] + 1))
            hosts.meet()

    def run_chunk(self, chunk: Chunk, progress: Progress) -> None:
        started, job, rows = time.perf_counter(), chunk.job, chunk.rows
        data = self.data[rows.start : rows.stop]
        sources = {"clean": data.floats()} | ({"attacked": self._attacked(rows)} if job.attacks else {})
        predict = functools.partial(predict_all, self.logits) if self.logits else None
        batch = Batch(data.ids, sources, data.labels, predict, max(0, _EXAMPLES - rows.start))
        try:
            results = list(job.run(self._networks(chunk), batch, progress))
        except NonFiniteError as error:
            raise RunError(
                f"Image {data.ids[error.row]} is not finite after the step from t = {error.t}, in {job.precision}. "
                "Nothing of its chunk was stored."
            ) from None
        facts = {"evaluations": chunk.evaluations, "seconds": round(time.perf_counter() - started, 2)}
        self.folder.add_chunk(rows, joined(results), parts=chunk.parts, **facts, **self.environment)

    def _attacked(self, rows: range) -> np.ndarray:
        """Each image is attacked once in a run, so all experiments and couplings see the same perturbation."""
        images = self.folder.attacked(rows)
        for stored, run in itertools.groupby(rows, set(images).__contains__):
            if not stored:
                new = list(run)
                data = self.data[new[0] : new[-1] + 1]
                keys = image_keys(self.study.seed, data.ids)
                made = np.asarray(self._attack(replicated(self.logits), data.floats(), data.require_labels(), keys))
                self.folder.add_attacked(range(new[0], new[-1] + 1), made)
                images |= zip(new, made, strict=True)
        return np.stack([images[row] for row in rows])
