"""Warnings that stay with the numbers which they are about."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from jaxpure.contracts.channels import taking
from jaxpure.data.dataset import Dataset
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits

_log = logging.getLogger("jaxpure")
_CHECKED_IMAGES = 128
_NEAR_CHANCE = 0.2
"""Of the way from chance to 100%."""


class Caution(NamedTuple):
    """It is about the tables whose names begin with `table`, and there about the rows with the values of `where`."""

    text: str
    table: str = ""
    where: Mapping[str, Any] = {}


def texts(cautions: Iterable[Caution], table: str | None = None) -> list[str]:
    """Each once. With a table's name, only those about it."""
    return list(dict.fromkeys(c.text for c in cautions if table is None or table.startswith(c.table)))


def with_warnings(name: str, table: pd.DataFrame, cautions: Iterable[Caution], overall: str = "") -> pd.DataFrame:
    """The table with a `warning` column. A row whose `attack` is `overall` has all the warnings of its purifier."""
    found: list[dict[str, None]] = [{} for _ in range(len(table))]
    for caution in (caution for caution in cautions if name.startswith(caution.table)):
        is_about = pd.Series(True, table.index)
        for column, value in caution.where.items():
            is_about &= (table[column] == value) | ((table.attack == overall) & (column in ("attack", "gradient")))
        for row in is_about.to_numpy().nonzero()[0]:
            found[row][caution.text] = None
    return table.assign(warning=[" ".join(row) for row in found])


def near_chance(subject: str, accuracy: float, images: int, classes: int) -> str | None:
    """What to say of a clean accuracy that tells of a fault, and not of robustness."""
    if accuracy > 1 / classes + _NEAR_CHANCE * (1 - 1 / classes):
        return None
    return (
        f"{subject} has a clean accuracy of {accuracy:.1%} on {images:,} image{'s' * (images > 1)}, which is near "
        f"chance ({1 / classes:.1%}) or below. The usual causes are another label order than the classifier's, and "
        "another normalisation (--mean, --std)."
    )


def check_accuracy(logits: Logits, classes: int, data: Dataset) -> str | None:
    """Log and return `near_chance` for the bare classifier on the first images, before the long work begins."""
    first = data[:_CHECKED_IMAGES]
    logits = taking("The classifier", logits, "classifier", data.image_shape)
    right = predict_all(logits, first.floats(), first.ids) == first.require_labels()
    if warning := near_chance("The classifier", right.mean(), len(first), classes):
        _log.warning("%s", warning)
    return warning
