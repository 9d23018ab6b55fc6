"""Warnings that are attached to the tables and rows that they concern."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.activity import doing
from jaxpure.data.dataset import Dataset
from jaxpure.inputs.classifier_guesses import is_near_chance
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits

_log = logging.getLogger("jaxpure")
_CHECKED_IMAGES = 128


class TableWarning(NamedTuple):
    """A warning about the tables whose names begin with `table`, and about their rows with the values of `where`."""

    text: str
    table: str = ""
    where: Mapping[str, Any] = {}


def stored_warnings(description: Mapping[str, Any]) -> list[TableWarning]:
    """The warnings in a `run.json`."""
    of_inputs = [TableWarning(text) for text in description.get("input_warnings", ())]
    return [*of_inputs, *(TableWarning(**warning) for warning in description.get("warnings", ()))]


def warning_texts(table_warnings: Iterable[TableWarning], table: str | None = None) -> list[str]:
    """The warnings' texts without repeats. With a table's name, only the texts about that table."""
    return list(dict.fromkeys(c.text for c in table_warnings if table is None or table.startswith(c.table)))


def with_warnings(
    name: str, table: pd.DataFrame, table_warnings: Iterable[TableWarning], overall: str = ""
) -> pd.DataFrame:
    """Add a `warning` column to the table. A row whose `attack` is `overall` gets all the warnings of its purifier."""
    found: list[dict[str, None]] = [{} for _ in range(len(table))]
    for warning in (warning for warning in table_warnings if name.startswith(warning.table)):
        is_about = pd.Series(True, table.index)
        for column, value in warning.where.items():
            is_about &= (table[column] == value) | ((table.attack == overall) & (column in ("attack", "gradient")))
        for row in is_about.to_numpy().nonzero()[0]:
            found[row][warning.text] = None
    return table.assign(warning=[" ".join(row) for row in found])


def near_chance(subject: str, accuracy: float, images: int, classes: int) -> str | None:
    """A warning if a clean accuracy is so low that it points to a fault in the inputs."""
    if not is_near_chance(accuracy, 1 / classes):
        return None
    return (
        f"{subject} has a clean accuracy of {accuracy:.1%} on {images:,} image{'s' * (images > 1)}, which is near "
        f"chance ({1 / classes:.1%}) or below. Usually either the data's labels are in a different order from the "
        "classifier's classes, or the classifier expects a different normalisation (--mean, --std)."
    )


@doing("Classifying the clean images", compiles="the classifier")
def check_accuracy(logits: Logits, classes: int, data: Dataset) -> str | None:
    """Log and return a warning if the classifier alone is near chance on the first images."""
    first = data[:_CHECKED_IMAGES]
    correct = predict_all(logits, first.floats(), first.ids) == first.require_labels()
    if warning := near_chance("The classifier", correct.mean(), len(first), classes):
        _log.warning("%s", warning)
    return warning
