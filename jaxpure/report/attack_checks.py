"""An evaluation's checks as a table, and the mark of a result that failed one."""

import pandas as pd

from jaxpure.evaluation.verdicts import CHECKS, ROW
from jaxpure.report.text import MISSING, Display, percent
from jaxpure.settings import as_text

FAILED = "‡"
FAILED_NOTE = f"{FAILED} The attack failed a check, so this accuracy is likely too high."
_NOTES = (
    "Each check takes up to 4 images that survived the attack.",
    "Unbounded is the accuracy that the attack leaves without a budget, and must be 5% or less.",
    "Converged, eot and black-box are the share of the margin's fall that more iterations, more EOT samples and a "
    "black-box search find, and must be 10% or less.",
    "Gradient is the margin's fall after one step along the gradient, over its change after a random step, and must be "
    "3 or more.",
    "A check is not run if it would cost too much, or if the row is older than the checks.",
    "It is inconclusive if the defence's noise could explain its failure.",
)


def failure_mark(row: pd.Series) -> str:
    """The mark after a robust accuracy whose attack failed a check. `row` is from `evaluate` or `evaluate_paper`."""
    return FAILED if row.failed_checks else ""


def _cell(row: pd.Series) -> str:
    if pd.isna(row.value):
        return str(row.result)
    value = f"{row.value:.1f}" if row.check == "gradient" else percent(row.value)
    return f"{'FAILED' if row.result == 'failed' else row.result} ({value})"


def checks_display(checks: pd.DataFrame) -> Display | None:
    """Tabulate each attack on each purifier against the checks. Returns None if no check applies."""
    if checks.empty:
        return None
    keys, rows = ROW if checks.budget.nunique() > 1 else ROW[:3], []
    for key, own in checks.groupby(keys, sort=False):
        cells = {row.check: _cell(row) for _, row in own.iterrows()}
        rows.append([*map(as_text, key), *(cells.get(name, MISSING) for name in CHECKS)])
    return Display("evaluate_checks", "Checks of each attack", [*keys, *CHECKS], rows, _NOTES, keys=len(keys))
