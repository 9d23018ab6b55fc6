"""A run folder, read for a notebook."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure.errors import choose
from jaxpure.report.content import read_run


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run has measured. `settings` are those of the latest call on its `folder`."""

    folder: Path
    findings: list[str]
    warnings: list[str]
    settings: dict[str, Any] = dataclasses.field(repr=False)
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


def load_run(folder: str | os.PathLike[str]) -> Result:
    """Return a run folder's `table(name)` and per-image `records(name)` as data frames, with its `findings`.

    The tables are made from the records, so an unfinished run gives what it has. Nothing is written.
    """
    path = Path(folder).expanduser()
    description, records, content = read_run(path)
    return Result(path, content.findings, content.warnings, description["settings"], content.tables, records)
