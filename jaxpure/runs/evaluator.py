"""Running an evaluation into a folder. It resumes at a finished row of the table, or inside an attack."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxpure.analysis.trial import Cell, Trial
from jaxpure.attacks.campaign import Standing
from jaxpure.devices import default_batch
from jaxpure.diffusion.lanes import Progress
from jaxpure.runs import precision
from jaxpure.runs.evaluation import EvaluationSettings
from jaxpure.runs.inputs import Loaded, check_classifier, study_data
from jaxpure.runs.purifiers import Chosen, lazy_score
from jaxpure.runs.session import Done, Estimate, Session, environment
from jaxpure.runs.standings import Standings

SECONDS_BETWEEN_SAVES = 30.0
_CHUNK_PIXELS = 256 * 32 * 32


class _Chunk(NamedTuple):
    cell: Cell
    rows: range
    work: int

    @property
    def parts(self) -> list[str]:
        return ["/".join(self.cell)]


class Evaluator(Session):
    """Purifiers, attacks and gradient modes may be added to a folder; a purifier's name keeps its meaning."""

    free_to_change = (
        *Session.free_to_change,
        "purifier",
        "attack",
        "gradient",
        "horizons",
        "sampler",
        "stride",
        "weights",
    )

    def __init__(self, settings: EvaluationSettings, out: Path) -> None:
        super().__init__(out)
        score = lazy_score(settings.score, settings.image_size)
        chosen = {name: Chosen(name, settings.defaults, score) for name in settings.purifier}
        source = study_data(settings)
        self.data = source.select(settings.images, settings.offset, settings.subset_seed)
        classifier = Loaded(
            settings.classifier, "classifier", mean=settings.mean, std=settings.std, image_size=settings.image_size
        )
        check_classifier(classifier, source)
        for purifier in chosen.values():
            purifier.check(source.image_size, source.name)
        models = {"classifier": classifier} | ({"score": score()} if any(p.diffuses for p in chosen.values()) else {})

        work = "chains" if set(settings.gradient) <= {"classifier", "bpda"} else "derivatives"
        resolved = {"evaluation": precision.resolve(settings.precision, work, jax.default_backend())}
        self.precisions: dict[str, str] = resolved | (self.stored or {}).get("precision", {})
        largest = max(getattr(p.settings, "size", None) or source.image_size for p in chosen.values()) if chosen else 1
        self.batch, self.rows = settings.batch or default_batch(largest), len(self.data)
        identities = {name: model.identity() for name, model in models.items()} | {"data": {"sha256": source.digest()}}
        purifiers = {name: purifier.at(self.precisions["evaluation"]) for name, purifier in chosen.items()}
        self.environment = environment((purifiers, classifier.at("float32")))
        self.description = {
            "settings": {"command": "evaluate", **vars(settings)},
            "precision": self.precisions,
            "inputs": identities | {f"purifier {name}": purifier.identity() for name, purifier in chosen.items()},
            "origins": {name: loaded.model.origin for name, loaded in models.items() if loaded.model},
            **self.environment,
        }
        self.refuse_changes()
        self.trial = Trial(
            purifiers,
            classifier.at("float32"),
            settings.attack,
            settings.gradient,
            settings,
            self.batch,
            source.image_size,
        )

    def refuse_changes(self) -> None:
        """Also keep describing the purifiers that the folder holds and this call does not name."""
        super().refuse_changes()
        stored: Mapping[str, Any] = self.stored or {}
        for key in ("inputs", "origins"):
            self.description[key] = stored.get(key, {}) | self.description[key]

    def _standings(self, cell: Cell) -> Standings:
        return Standings(self.folder.path, self.trial.attacked_as(cell))

    def _ranges(self, cell: Cell, missing: range) -> Iterator[range]:
        """An attack that was begun keeps its rows, whatever the devices are now."""
        begun = {rows.start: rows for rows in self._standings(cell).begun() if rows.stop <= missing.stop}
        size = max(_CHUNK_PIXELS // self.data.image_size**2, 16, self.batch * jax.local_device_count())
        size, start = min(size, math.ceil(len(missing) / jax.process_count())), missing.start
        while start < missing.stop:
            rows = begun.get(start) or range(start, min(start + size, missing.stop, *(r for r in begun if r > start)))
            yield rows
            start = rows.stop

    def plan(self, done: Done) -> list[_Chunk]:
        self.trial.batch, chunks = self.batch, []
        for cell in self.trial.cells:
            for finished, run in itertools.groupby(range(self.rows), done.get("/".join(cell), set()).__contains__):
                if not finished:
                    first, *rest = run
                    ranges = self._ranges(cell, range(first, first + 1 + len(rest)))
                    chunks += [_Chunk(cell, rows, len(rows) * self.trial.most(cell).passes) for rows in ranges]
        return sorted(chunks, key=lambda chunk: chunk.rows.start)

    def estimate(self) -> Estimate:
        chunks, rehearsed = self.remaining(), {}
        for cell, rows, _ in chunks:
            if cell not in rehearsed:
                rehearsed[cell] = self.trial.rehearse(cell, self.data[rows.start : rows.stop])
        return Estimate(
            sum(len(rows) * self.trial.most(cell).evaluations for cell, rows, _ in chunks),
            max((memory for _, memory in rehearsed.values()), default=0),
            sum(len(rows) * rehearsed[cell][0] for cell, rows, _ in chunks),
        )

    def run_chunk(self, chunk: _Chunk, progress: Progress) -> None:
        (cell, rows, unreported), standings = chunk, self._standings(chunk.cell)
        started = saved = time.perf_counter()

        def report(passes: int) -> None:
            nonlocal unreported
            progress(min(passes, unreported))
            unreported = max(0, unreported - passes)

        def keep(standing: Standing) -> None:
            nonlocal saved
            if time.perf_counter() - saved >= SECONDS_BETWEEN_SAVES:
                standings.save(rows, standing)
                saved = time.perf_counter()

        data = self.data[rows.start : rows.stop]
        standing = self.trial.campaign(cell, data, progress=report, keep=keep).run(standings.load(rows))
        standings.save(rows, standing)
        records, evaluations = self.trial.score(cell, data, standing, report)
        seconds = round(time.perf_counter() - started, 2)
        facts = {"evaluations": evaluations, "seconds": seconds, "order": self.trial.cells.index(cell)}
        self.folder.add_chunk(rows, records, parts=chunk.parts, **facts, **self.environment)
        report(unreported)
