"""Reading the results in a run folder from Python: `jaxpure.load_run`."""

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
    """The results of a run, as `run` and `load_run` return them.

    Use `table` for the summary tables, and `records` for the per-image measurements.

    Attributes:
        folder: The folder that was loaded, or the first one if several were given.
        findings: The findings of the report, as sentences.
        warnings: The warnings that apply to the results.
        settings: The settings of the latest call that wrote to the folder. For joined evaluations, these are the
            settings on which all of them agree.
        folders: All the run folders that the results come from.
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
        """The names that `table` accepts."""
        return list(self._tables)

    @property
    def record_names(self) -> list[str]:
        """The names that `records` accepts."""
        return list(self._records)

    def table(self, name: str) -> pd.DataFrame:
        """Return a summary table.

        Args:
            name: One of `table_names`.

        Returns:
            A copy of the table that the report writes as `NAME.csv`.

        Raises:
            InputError: If the run has no table of that name.
        """
        return self._tables[choose("table", name, self._tables)].copy()

    def records(self, name: str) -> pd.DataFrame:
        """Return the per-image measurements from which the tables are made.

        Args:
            name: One of `record_names`.

        Returns:
            A copy of the records, with one row per image and measurement.

        Raises:
            InputError: If the run has no records of that name.
        """
        return self._records[choose("kind of record", name, self._records)].copy()


def _named(folders: Folder | Iterable[Folder] | Mapping[str, Folder]) -> list[Named]:
    if isinstance(folders, Mapping):
        named = [Named.labelled(label, path, has_options=False) for label, path in folders.items()]
    else:
        paths = folders if isinstance(folders, Iterable) and not isinstance(folders, str) else [folders]
        named = [Named(str(path), path) for path in paths]
    for each in named:
        if not isinstance(each.source, str | os.PathLike):
            raise InputError(f"load_run needs the path of a run folder, but got a {type(each.source).__name__}.")
    return named


def load_run(folder: Folder | Iterable[Folder] | Mapping[str, Folder]) -> Result:
    """Load the tables, per-image records and findings of a run folder.

    The tables are computed from the records, so an unfinished run gives the results that it has so far. Nothing is
    written to disk.

    Args:
        folder: The path of a run folder, or a list of the folders of several evaluations. Several evaluations are
            joined into one table, as `jaxpure report A B --out DIR` joins them; the folder that this command wrote can
            be loaded too. A mapping from labels to folders also labels each evaluation, which distinguishes different
            models that have the same name.

    Returns:
        A `Result`, whose methods `table(name)` and `records(name)` return pandas data frames.

    Raises:
        InputError: If a path is not a run folder, or if one of several folders does not hold an evaluation.

    Examples:
        >>> import jaxpure, numpy as np, tempfile
        >>> study = {"injection": {"horizons": 10, "epsilons": 0.1, "positions": [0.2, 0.8]}, "coupling": "shared"}
        >>> with tempfile.TemporaryDirectory() as out:
        ...     _ = jaxpure.run(study, out, score=lambda x, s: -x, data=np.full((2, 8, 8, 3), 0.5), control_images=0)
        ...     result = jaxpure.load_run(out)
        >>> result.table_names
        ['injection', 'injection_summary']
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
