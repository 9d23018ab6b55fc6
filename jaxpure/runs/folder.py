"""A run on disk: `run.json`, and a folder under `records/` for each finished chunk."""

import collections
import dataclasses
import logging
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure import files
from jaxpure.errors import InputError
from jaxpure.runs.description import read_description
from jaxpure.runs.job import Chunk, ChunkResult
from jaxpure.runs.records import Records, joined

FORMAT = 1
_log = logging.getLogger("jaxpure")


def _is_damaged(chunk: Path) -> bool:
    try:
        hashes = files.read_json(chunk / "chunk.json")["tables"]
        return any(files.sha256(chunk / f"{name}.parquet") != digest for name, digest in hashes.items())
    except (InputError, FileNotFoundError, KeyError):
        return True


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Chunks appear whole or not at all and never change, so whatever is there can be trusted and reported."""

    path: Path
    _read: dict[Path, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def description(self) -> dict[str, Any] | None:
        """The content of `run.json`, or None for a folder that is new or empty."""
        return read_description(self.path / "run.json", FORMAT, "run")

    def precisions(self) -> dict[str, str]:
        """The precision that each kind of work began in, which holds on any later device."""
        return (self.description() or {}).get("precision", {})

    def describe(self, description: Mapping[str, Any]) -> None:
        """Write `run.json`, with the totals of the chunks so far."""
        chunks = self._chunks().values()
        totals = {key: sum(chunk[key] for chunk in chunks) for key in ("evaluations", "seconds")}
        files.write_json(self.path / "run.json", {"format": FORMAT, **description, **totals})

    def _chunks(self) -> dict[Path, dict[str, Any]]:
        folders = [path for path in files.visible(self.path / "records") if path.is_dir()]
        self._read.update(
            {folder: files.read_json(folder / "chunk.json") for folder in folders if folder not in self._read}
        )
        return {folder: self._read[folder] for folder in folders}

    def _damaged(self) -> list[Path]:
        return [path for path in files.visible(self.path / "records") if path.is_dir() and _is_damaged(path)]

    def set_aside_damage(self) -> None:
        """Move chunks that fail their hashes to `damaged/`, so that their rows are run again."""
        for folder in self._damaged():
            (self.path / "damaged").mkdir(exist_ok=True)
            folder.rename(self.path / "damaged" / folder.name)
            _log.warning("%s is damaged. It is moved to %s, and done again.", folder, self.path / "damaged")

    def done(self) -> dict[str, set[int]]:
        """The finished rows of each measurement."""
        rows: dict[str, set[int]] = collections.defaultdict(set)
        for chunk in self._chunks().values():
            for measurement in chunk["parts"]:
                rows[measurement].update(range(*chunk["rows"]))
        return dict(rows)

    def add_chunk(self, chunk: Chunk, result: ChunkResult, seconds: float, environment: Mapping[str, Any]) -> None:
        """Store a chunk's tables, with their hashes and what they cost."""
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
                **environment,
                "tables": {name: files.sha256(partial / f"{name}.parquet") for name in result.records},
            }
            files.write_json(partial / "chunk.json", facts)

    def records(self) -> Records:
        """Every table, joined over chunks: by first row, and then in the order that the work was asked for."""
        for folder in self._damaged():
            raise InputError(f"{folder} is damaged. The run's own command will set it aside and redo it.")
        chunks = self._chunks()
        in_order = sorted(chunks, key=lambda folder: (chunks[folder]["rows"][0], chunks[folder].get("order", 0)))
        return joined(
            [{name: pd.read_parquet(f / f"{name}.parquet") for name in chunks[f]["tables"]} for f in in_order]
        )
