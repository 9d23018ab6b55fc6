"""Evaluations with chosen results, as a run folder gives them to the report."""

from pathlib import Path

import numpy as np
import pandas as pd

from jaxpure.evaluation.image_scores import COMBINATION
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from tests.evaluation.test_sweeps import records_of


def keeping(draws=1, **counts):
    """Each purifier's results on 20 images, of which it classifies so many of the first correctly."""
    return {name: np.repeat(np.arange(20)[:, None] < count, draws, 1) for name, count in counts.items()}


def measured(results, **columns):
    flaws = dict.fromkeys(("gradients", "zero_gradients", "not_finite_gradients", "distance"), 0)
    return records_of(results, **flaws | {"outside": False, "probabilities": False, "classes": 10} | columns)


def stored(*records, name="run", label=None, inputs=None, labels=None, failed=(), **settings):
    """`inputs` replaces some identities, and the purifiers in `failed` fail the unbounded check."""
    records = pd.concat(records, ignore_index=True)
    each = records[COMBINATION].drop_duplicates()
    tables = {
        "evaluate": records,
        "evaluate_cost": each.assign(
            images=2, attack_seconds=8, defence_seconds=0.5, defence_calls=200, attack_calls=0, modelled_ratio=np.nan
        ),
    }
    if failed:
        found = {"check": "unbounded", "affordable": 1, "image": 0, "found": 1.0, "reference": 1.0, "error": 0.0}
        tables["evaluate_checks"] = each[each.purifier.isin(failed)].assign(**found)
    identities = {"classifier": {"sha256": "weights"}, "data": {"sha256": "pixels", "channels": 3}}
    identities |= {f"purifier {own}": {"method": "none"} if own == "none" else {} for own in records.purifier}
    description = {
        "settings": {"command": "evaluate", **EvaluationSettings(norm=records.norm[0], **settings).as_stored()},
        "precision": {"evaluation": "float32"},
        "inputs": identities | (inputs or {}),
        "labels": labels or {},
        "device": {"kind": "cpu"},
    }
    return StoredRun(Path(name), description, tables, label or name, label)


def table_of(*runs):
    return content_of(runs).leads[0]


def values(table):
    """The rows of the paper's table, without the intervals and the costs."""
    return [[pd.Series(cell).replace(r" \[.*\]", "", regex=True).item() for cell in row[:-2]] for row in table.rows]
