"""The tables and warnings of joined evaluations: as the report works with them, and as users get them."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from jaxpure.attacks.settings import standard_budget
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.pairs import with_holm_correction
from jaxpure.evaluation.papers import has_ensemble
from jaxpure.evaluation.settings import is_imagenet
from jaxpure.evaluation.summaries import summarize_evaluation, with_attack_options_as_columns
from jaxpure.evaluation.warnings import find_warnings
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.joining.measurements import JoinedRecords, ThreatKind, join_records
from jaxpure.report.joining.rows import ImageSets, Row, find_rows
from jaxpure.runs.records import Records, joined
from jaxpure.runs.warnings import TableWarning, stored_warnings, with_warnings


@dataclasses.dataclass(frozen=True)
class ThreatResults:
    """The results under one kind of threat model. In their column `purifier`, these tables have each row's `name`.

    `budgets` begins with the one that the findings and the figures lead with.
    """

    kind: ThreatKind
    records: Records
    tables: dict[str, pd.DataFrame]
    warnings: list[TableWarning]
    budgets: list[float]
    runs: list[StoredRun]


def _budgets(found: JoinedRecords) -> list[float]:
    """The standard budget if it was measured, or else the largest, and then the others in ascending order."""
    budgets = sorted({key.budget for key in found.measurements})
    standard = (
        key.budget
        for key, each in found.measurements.items()
        if key.budget == standard_budget(found.kind.norm, imagenet=is_imagenet(each.run.settings))
    )
    leading = next(standard, budgets[-1])
    return [leading, *(budget for budget in budgets if budget != leading)]


class JoinedEvaluations:
    """Evaluations as one table. `image_sets` is None for a single folder, whose images are all one set."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self.runs = runs
        rows, image_sets = find_rows(runs)
        self.rows: dict[str, Row] = {row.name: row for row in rows}
        self.image_sets: ImageSets | None = image_sets
        self.scorings = list(dict.fromkeys(run.settings.get("scoring", "mean") for run in runs))
        """The scorings that the folders asked for. The table uses the mean, unless they all agree on another."""
        self.threats = [self._results(found) for found in join_records(rows)]
        self._correct_all_pairs_together()

    def _image_set(self, name: str, ids: pd.Index) -> int:
        return self.image_sets.number(self.rows[name].data, ids) if self.image_sets else 0

    def _stored_warnings(self, found: JoinedRecords) -> Iterator[TableWarning]:
        rows_of = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for row in dict.fromkeys(each.row for each in found.measurements.values()):
            for purifier in row.purifiers:
                rows_of[purifier.run][row.name] = None
        for run, names in rows_of.items():
            for warning in stored_warnings(run.description):
                text = f"In the run {run.name}: {warning.text}" if len(self.runs) > 1 else warning.text
                yield from (TableWarning(text, warning.table, {"purifier": name}) for name in names)

    def _results(self, found: JoinedRecords) -> ThreatResults:
        bare = [name for name, row in self.rows.items() if row.is_bare]
        tables = summarize_evaluation(
            found.records,
            self.scorings[0] if len(self.scorings) == 1 else "mean",
            ensemble=all(has_ensemble(run.settings) for run in self.runs),
            bare=bare,
            image_set=self._image_set if self.image_sets else None,
        )
        precisions = {
            key[:3]: each.run.description["precision"]["evaluation"] for key, each in found.measurements.items()
        }
        warnings = [*self._stored_warnings(found), *find_warnings(found.records["evaluate"], tables, bare, precisions)]
        for name in ("evaluate", "evaluate_paper"):
            tables[name] = with_warnings(name, tables[name], warnings, WORST_CASE)
        runs = list(dict.fromkeys(each.run for each in found.measurements.values()))
        return ThreatResults(found.kind, found.records, tables, warnings, _budgets(found), runs)

    def _correct_all_pairs_together(self) -> None:
        """The Holm correction covers the comparisons under all threat models."""
        having = [each.tables for each in self.threats if "evaluate_paired" in each.tables]
        if len(having) > 1:
            pairs = with_holm_correction(
                pd.concat([tables["evaluate_paired"] for tables in having], keys=range(len(having)))
            )
            for place, tables in enumerate(having):
                tables["evaluate_paired"] = pairs.loc[place]

    def costs(self) -> pd.DataFrame:
        """The median `defence_seconds` and `defence_calls` of each row, for one image and one noise sample."""
        costs = pd.concat([each.tables["evaluate_cost"] for each in self.threats])
        return costs.groupby("purifier")[["defence_seconds", "defence_calls"]].median()

    def _for_users(self, table: pd.DataFrame, kind: ThreatKind) -> pd.DataFrame:
        """The table with a row's classifier and purifier in place of its name, and with its threat model."""

        def of_rows(column: str, field: str) -> pd.Series:
            return table[column].map({name: getattr(row, field) for name, row in self.rows.items()})

        columns = {"classifier": of_rows("purifier", "classifier"), "purifier": of_rows("purifier", "purifier")}
        if "other" in table:
            columns |= {"other_classifier": of_rows("other", "classifier"), "other": of_rows("other", "purifier")}
        if self.image_sets and "image_set" not in table:
            columns["image_set"] = of_rows("purifier", "image_set")
        varying = [field for field in kind._fields if len({getattr(each.kind, field) for each in self.threats}) > 1]
        columns |= {field: getattr(kind, field) for field in varying}
        return with_attack_options_as_columns(table).assign(**columns)

    def _joined_for_users(self, by_threat: Iterable[Records]) -> Records:
        """Join the tables of each threat model, which come in the order of `threats`."""
        pairs = zip(self.threats, by_threat, strict=True)
        return joined([{name: self._for_users(table, each.kind) for name, table in own.items()} for each, own in pairs])

    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables to write as CSV files. With one folder, only `evaluate_paper` names the classifier."""
        tables = self._joined_for_users(each.tables for each in self.threats)
        for name in tables.keys() - {"evaluate_paper"} if len(self.runs) == 1 else ():
            tables[name] = tables[name].drop(columns=["classifier", "other_classifier"], errors="ignore")
        return tables | {"evaluate_rows": self._rows_table()}

    def records(self) -> Records:
        """The records of all folders, with each measurement once."""
        return self._joined_for_users(each.records for each in self.threats)

    def _rows_table(self) -> pd.DataFrame:
        rows = {
            name: {
                "classifier": row.classifier,
                "purifier": row.purifier,
                "source": row.purifiers[0].source,
                "data": row.purifiers[0].run.settings["data"],
                "images": len(row.images[1]),
                "image_set": row.image_set,
                "folders": ", ".join(purifier.run.name for purifier in row.purifiers),
            }
            for name, row in self.rows.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").join(self.costs()).reset_index(drop=True)
