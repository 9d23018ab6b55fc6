"""A run on disk: `run.json`, and a folder under `records/` for each finished chunk."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.errors import InputError
from jaxpure.runs.description import is_lost, read_description, write_description
from jaxpure.runs.job import Chunk, ChunkResult
from jaxpure.runs.older_formats import SELECTION_AT_FIRST, WorkTranslation, upgraded_run
from jaxpure.runs.records import Records, joined
from jaxpure.storage import files

FORMATS = {"evaluate": 3, "certify": 2, None: 1}
"""The version of the format that each command writes. The study's experiments do not store a command."""
_log = logging.getLogger("jaxpure")


def _is_damaged(chunk: Path) -> bool:
    try:
        hashes = files.read_json(chunk / "chunk.json")["tables"]
        return any(files.sha256(chunk / f"{name}.parquet") != digest for name, digest in hashes.items())
    except (InputError, FileNotFoundError, KeyError):
        return True


class Totals(NamedTuple):
    """The total cost of a run's chunks."""

    evaluations: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """A run's folder. Chunks are written atomically and never change, so every stored chunk can be reported."""

    path: Path
    adopt: bool = False
    """Whether the user confirms that the current command made the records of a folder whose `run.json` is lost."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings of the current call, in the form in which they are stored."""
    _read: dict[Path, dict[str, Any]] = dataclasses.field(default_factory=dict)
    _copies: set[Path] = dataclasses.field(default_factory=set)

    def _stored(self) -> dict[str, Any] | None:
        has_work = any((self.path / name).is_dir() for name in ("records", "attacked"))
        if has_work and is_lost(self.path / "run.json"):
            if self.adopt:
                return None
            raise InputError(
                f"{self.path} contains the work of a run, but its run.json is missing or damaged, so the run's "
                "settings cannot be checked. To resume, repeat the command that made the folder and add --adopt."
            )
        return read_description(self.path / "run.json", max(FORMATS.values()), "run")

    def description(self) -> dict[str, Any] | None:
        """The content of `run.json`, or None for a folder that is new, empty or being adopted."""
        return upgraded_run(stored) if (stored := self._stored()) else None

    def begun_under(self) -> Mapping[str, Any]:
        """The settings that selected the folder's images. Without `run.json`, they are read from a chunk, if any."""
        if description := self.description():
            return description["settings"]
        return next((chunk.get("selection", SELECTION_AT_FIRST) for chunk in self._chunks().values()), {})

    @functools.cached_property
    def translation(self) -> WorkTranslation:
        """The translation of the folder's older work into the current names and columns."""
        measurements = (name for chunk in self._chunks().values() for name in chunk["parts"])
        return WorkTranslation.of(self.path, self._stored(), self.settings, measurements)

    def _content(self, description: Mapping[str, Any], totals: Totals) -> dict[str, Any]:
        version = FORMATS[description["settings"].get("command")]
        return {"format": version, **description, **self.translation.as_json(), **totals._asdict()}

    def describe(self, description: Mapping[str, Any]) -> Totals:
        """Write `run.json` and its backup copy, with the total cost of the finished chunks."""
        chunks = self._chunks().values()
        totals = Totals(*(sum(chunk[key] for chunk in chunks) for key in Totals._fields))
        write_description(self.path / "run.json", self._content(description, totals))
        return totals

    def update_totals(self, description: Mapping[str, Any], totals: Totals) -> None:
        """Write `run.json` with the given totals, without reading the chunks."""
        files.write_json(self.path / "run.json", self._content(description, totals))

    def _chunks(self) -> dict[Path, dict[str, Any]]:
        """The finished chunks. A copy of a chunk is ignored, and two chunks that share a record are refused."""
        folders = [path for path in files.visible(self.path / "records") if (path / "chunk.json").is_file()]
        for folder in set(folders) - self._read.keys():
            with contextlib.suppress(InputError):  # It is damaged, and counts as not done.
                self._read[folder] = files.read_json(folder / "chunk.json")
        chunks: dict[Path, dict[str, Any]] = {}
        owners: dict[tuple[str, int], Path] = {}
        for folder in sorted(filter(self._read.__contains__, folders), key=lambda folder: len(folder.name)):
            chunk = self._read[folder]
            records = list(itertools.product(chunk["parts"], range(*chunk["rows"])))
            if (other := next((owners[record] for record in records if record in owners), None)) is None:
                chunks[folder] = chunk
                owners |= dict.fromkeys(records, folder)
            elif self._read[other] != chunk:
                raise InputError(
                    f"{other} and {folder} both contain records of the same images. Move one of them out of the run "
                    "folder."
                )
            elif folder not in self._copies:
                self._copies.add(folder)
                _log.warning("%s is a copy of %s, so it is ignored.", folder, other.name)
        return dict(sorted(chunks.items()))

    def _damaged(self) -> list[Path]:
        return [path for path in files.visible(self.path / "records") if path.is_dir() and _is_damaged(path)]

    def set_aside_damage(self) -> None:
        """Move chunks whose files do not match their hashes to `damaged/`, so that their rows are computed again."""
        for folder in self._damaged():
            (self.path / "damaged").mkdir(exist_ok=True)
            aside = self.path / "damaged" / folder.name
            folder.rename(aside.with_name(f"{aside.name}-{uuid.uuid4().hex[:8]}") if aside.exists() else aside)
            _log.warning(
                "%s is damaged. It was moved to %s, and its records will be computed again.",
                folder,
                self.path / "damaged",
            )

    def done(self) -> dict[str, set[int]]:
        """The finished rows of each measurement."""
        rows: dict[str, set[int]] = collections.defaultdict(set)
        for chunk in self._chunks().values():
            for measurement in chunk["parts"]:
                rows[self.translation.measurement(measurement)].update(range(*chunk["rows"]))
        return dict(rows)

    def add_chunk(self, chunk: Chunk, result: ChunkResult, seconds: float, context: Mapping[str, Any]) -> None:
        """Store a chunk's tables with their hashes, their cost and the `context` in which they were computed."""
        with files.atomic(self.path / "records" / f"{chunk.rows.start:06d}-{uuid.uuid4().hex[:8]}") as partial:
            partial.mkdir()
            for name, table in result.records.items():
                table.to_parquet(partial / f"{name}.parquet", index=False)
            facts = {
                "rows": [chunk.rows.start, chunk.rows.stop],
                "parts": list(chunk.measurements),
                "evaluations": result.evaluations,
                "seconds": round(seconds, 2),
                "order": result.order,
                **context,
                "tables": {name: files.sha256(partial / f"{name}.parquet") for name in result.records},
            }
            files.write_json(partial / "chunk.json", facts)

    def records(self) -> Records:
        """Join each table over all chunks. Chunks are sorted by their first row, `order` and measurements."""
        for folder in self._damaged():
            raise InputError(
                f"{folder} is damaged. Repeat the command that made this run, which will move the damaged records "
                "aside and compute them again."
            )
        chunks = self._chunks()

        def place(folder: Path) -> tuple[int, int, list[str]]:
            # Chunks of separate commands can have the same order, and their folders' names are random.
            return chunks[folder]["rows"][0], chunks[folder].get("order", 0), chunks[folder]["parts"]

        def tables_in(folder: Path) -> Records:
            tables = {name: pd.read_parquet(folder / f"{name}.parquet") for name in chunks[folder]["tables"]}
            return {name: self.translation.table(name, table) for name, table in tables.items()}

        return joined(list(map(tables_in, sorted(chunks, key=place))))
