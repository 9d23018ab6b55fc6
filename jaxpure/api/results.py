"""A run folder, read for a notebook."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure.errors import InputError, choose
from jaxpure.evaluation.summaries import with_attack_options_as_columns
from jaxpure.names import Named
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import read_runs

Folder = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run has measured. `settings` are those of the latest call on its `folder`.

    For joined evaluations, `folders` lists all run folders, and `settings` are those on which they agree.
    """

    folder: Path
    findings: list[str]
    warnings: list[str]
    settings: dict[str, Any] = dataclasses.field(repr=False)
    folders: list[Path] = dataclasses.field(repr=False)
    _tables: Mapping[str, pd.DataFrame] = dataclasses.field(repr=False)
    _records: Mapping[str, pd.DataFrame] = dataclasses.field(repr=False)

    @property
    def table_names(self) -> list[str]:
        """The names that `table` takes."""
        return list(self._tables)

    @property
    def record_names(self) -> list[str]:
        """The names that `records` takes."""
        return list(self._records)

    def table(self, name: str) -> pd.DataFrame:
        """A copy of what the report writes as NAME.csv."""
        return self._tables[choose("table", name, self._tables)].copy()

    def records(self, name: str) -> pd.DataFrame:
        """A copy of the records behind the tables, with a row per image and measurement."""
        return self._records[choose("kind of record", name, self._records)].copy()


def _named(folders: Folder | Iterable[Folder] | Mapping[str, Folder]) -> list[Named]:
    if isinstance(folders, Mapping):
        named = [Named.labelled(label, path, has_options=False) for label, path in folders.items()]
    else:
        paths = folders if isinstance(folders, Iterable) and not isinstance(folders, str) else [folders]
        named = [Named(str(path), path) for path in paths]
    for each in named:
        if not isinstance(each.source, str | os.PathLike):
            raise InputError(f"A run folder is given by its path, not as a {type(each.source).__name__}.")
    return named


def load_run(folder: Folder | Iterable[Folder] | Mapping[str, Folder]) -> Result:
    """Return a run folder's `table(name)` and per-image `records(name)` as data frames, with its `findings`.

    A list of evaluations is joined into one table, as by `jaxpure report A B --out DIR`, and so is the folder that
    this command wrote. A mapping also gives each folder a label, which tells apart different models of one name.
    The tables are made from the records, so an unfinished run gives what it has. Nothing is written.
    """
    given = _named(folder)
    first, *others = runs = read_runs(given)
    content = content_of(runs)
    if others and content.joined:
        records = content.joined.records()
    else:
        records = {name: with_attack_options_as_columns(table) for name, table in first.records.items()}
    settings = {
        key: value for key, value in first.settings.items() if all(run.settings.get(key) == value for run in runs)
    }
    path, paths = Path(given[0].source).expanduser(), [run.path for run in runs]
    return Result(path, content.findings, content.warnings, settings, paths, content.tables, records)
