"""A run on disk: `run.json`, a folder under `records/` for each finished chunk, and the attacked images."""

import collections
import dataclasses
import logging
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxpure import files
from jaxpure.errors import InputError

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
        if (self.path / "run.json").is_file():
            return files.read_json(self.path / "run.json", FORMAT)
        if self.path.is_file() or files.visible(self.path):
            raise InputError(f"{self.path} is not empty and is not a run folder (it has no run.json).")
        return None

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

    def set_aside_damage(self) -> None:
        """Move chunks that fail their hashes to `damaged/`, so that their rows are run again."""
        for folder in filter(_is_damaged, filter(Path.is_dir, files.visible(self.path / "records"))):
            (self.path / "damaged").mkdir(exist_ok=True)
            folder.rename(self.path / "damaged" / folder.name)
            _log.warning("%s is damaged. It is moved to %s, and done again.", folder, self.path / "damaged")

    def done(self) -> dict[str, set[int]]:
        """The finished rows of each part."""
        rows: dict[str, set[int]] = collections.defaultdict(set)
        for chunk in self._chunks().values():
            for part in chunk["parts"]:
                rows[part].update(range(*chunk["rows"]))
        return dict(rows)

    def add_chunk(self, rows: range, tables: Mapping[str, pd.DataFrame], **facts: Any) -> None:
        """Store a chunk's tables with their hashes, and its `parts`, `evaluations` and `seconds`."""
        with files.atomic(self.path / "records" / f"{rows.start:06d}-{uuid.uuid4().hex[:8]}") as partial:
            partial.mkdir()
            for name, table in tables.items():
                table.to_parquet(partial / f"{name}.parquet", index=False)
            hashes = {name: files.sha256(partial / f"{name}.parquet") for name in tables}
            files.write_json(partial / "chunk.json", {"rows": [rows.start, rows.stop], **facts, "tables": hashes})

    def records(self) -> dict[str, pd.DataFrame]:
        """Every table, joined over chunks."""
        pieces = collections.defaultdict(list)
        for folder in filter(_is_damaged, filter(Path.is_dir, files.visible(self.path / "records"))):
            raise InputError(f"{folder} is damaged. The run's own command will set it aside and redo it.")
        # In the order of the purifiers and attacks that were asked for.
        for folder, chunk in sorted(
            self._chunks().items(), key=lambda item: (item[1]["rows"][0], item[1].get("order", 0))
        ):
            for name in chunk["tables"]:
                pieces[name].append(pd.read_parquet(folder / f"{name}.parquet"))
        return {name: pd.concat(tables, ignore_index=True) for name, tables in pieces.items()}

    def attacked(self, rows: Iterable[int]) -> dict[int, np.ndarray]:
        """Those of the rows' attacked images that are stored."""
        wanted = set(rows)
        found: dict[int, np.ndarray] = {}
        for path in (self.path / "attacked").glob("[0-9]*-*.npy"):
            stored = range(*map(int, path.stem.split("-")))
            if wanted.intersection(stored):
                try:
                    images = np.load(path, mmap_mode="r")
                except (ValueError, EOFError):
                    raise InputError(f"{path} is damaged. Delete it, and its images will be attacked again.") from None
                found |= {row: np.array(images[row - stored.start]) for row in wanted.intersection(stored)}
        return found

    def add_attacked(self, rows: range, images: np.ndarray) -> None:
        """Store attacked images."""
        with files.atomic(self.path / "attacked" / f"{rows.start:06d}-{rows.stop:06d}.npy") as partial:
            np.save(partial, images)
