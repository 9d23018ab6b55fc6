"""An evaluation's checks as a table, and the mark of a result that failed one."""

import pandas as pd

from jaxpure.evaluation.verdicts import CHECKS, ROW
from jaxpure.report.text import MISSING, Display, percent
from jaxpure.settings import as_text

FAILED = "‡"
FAILED_NOTE = f"{FAILED} The attack failed a check of its strength, so this accuracy is likely too high."
_NOTES = (
    "Each check uses up to 4 images that survived the attack on at least one noise sample. If a check FAILED, the "
    "attack was too weak, and the robust accuracy is likely too high. Passing is evidence of a sound attack, but not "
    "proof. An attack tries to lower the margin, which is the logit of the true class minus the largest other logit.",
    "Unbounded: does the attack succeed when its budget is unlimited? The value is the remaining accuracy, which must "
    "be 5% or less.",
    "Converged: do more iterations lower the margin further? The value is the share of the total decrease in margin "
    "that the attack had missed, which must be 10% or less.",
    "EOT: does averaging each gradient over more samples of the defence's noise lower the margin further? The value "
    "is the share of the total decrease that the attack had missed, which must be 10% or less.",
    "Gradient: is the attack's gradient better than a random direction? The value is the decrease in margin after one "
    "gradient step, divided by the typical change after a random step. It must be 3 or more.",
    "Black-box: does a search without gradients lower the margin further, which would suggest a masked gradient? The "
    "value is the share of the total decrease that the attack had missed, which must be 10% or less.",
    "Inconclusive means that the value is outside its limit, but that the defence's noise could explain this, so the "
    "check neither passed nor failed. No survivor means that the attack broke every image, so no check is needed. Not "
    "run means that the check was too expensive, raised an error, or did not exist when the result was measured. A "
    "dash means that the check does not apply.",
)


def failure_mark(row: pd.Series) -> str:
    """The mark after a robust accuracy whose attack failed a check. `row` is from `evaluate` or `evaluate_paper`."""
    return FAILED if row.failed_checks else ""


def _cell(row: pd.Series) -> str:
    if pd.isna(row.value):
        return str(row.result)
    value = f"{'accuracy' if row.check == 'unbounded' else 'missed'} {percent(row.value)}"
    value = f"{row.value:.1f}× random" if row.check == "gradient" else value
    return f"{'FAILED' if row.result == 'failed' else row.result} ({value})"


def checks_display(checks: pd.DataFrame) -> Display | None:
    """Tabulate each attack on each purifier against the checks. Returns None if no check applies."""
    if checks.empty:
        return None
    keys, rows = ROW if checks.budget.nunique() > 1 else ROW[:3], []
    for key, own in checks.groupby(keys, sort=False):
        cells = {row.check: _cell(row) for _, row in own.iterrows()}
        rows.append([*map(as_text, key), *(cells.get(name, MISSING) for name in CHECKS)])
    title = "Checks of each attack, for signs that it was too weak"
    header = [*("gradient mode" if key == "gradient" else key for key in keys), *CHECKS]
    return Display("evaluate_checks", title, header, rows, _NOTES, keys=len(keys))
