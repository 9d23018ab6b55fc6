"""An evaluation's findings, as a few short sentences."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.intervals import SIGNIFICANCE
from jaxpure.report.paper_table import unseen_purifiers
from jaxpure.report.robustness import deciding_pairs
from jaxpure.report.text import count_of, estimate, percent, threat
from jaxpure.runs.records import Tables


def strongest_attack(table: pd.DataFrame, purifier: str) -> pd.Series:
    """The row of `evaluate_paper` for the most successful attack on a purifier, at its largest budget."""
    rows = table[(table.purifier == purifier) & (table.attack != WORST_CASE)]
    rows = rows[rows.budget == rows.budget.max()]
    return rows.loc[rows.success.fillna(0).idxmax() if "success" in rows else rows.robust.idxmin()]


def _advantage(tables: Tables, best: pd.Series, second: pd.Series) -> Iterator[str]:
    pairs, names = deciding_pairs(tables), [best.purifier, second.purifier]
    pairs = pairs[pairs.purifier.isin(names) & pairs.other.isin(names) & (pairs.budget == best.budget)]
    # If the two purifiers met different attacks, no single comparison is that of their worst cases.
    table = tables["evaluate_paper"]
    rows = table[table.purifier.isin(names) & (table.budget == best.budget)]
    if len(pairs) != 1 or (pairs.attack.iloc[0] != WORST_CASE and len(rows) > 4):
        return
    pair = pairs.iloc[0]
    ahead = pair.difference if pair.purifier == best.purifier else -pair.difference
    verdict = "holds" if pair.p_holm < SIGNIFICANCE and ahead > 0 else "cannot be told from chance"
    yield f"Its lead of {100 * ahead:.1f} points over {second.purifier} {verdict} (Holm's p = {pair.p_holm:.2g})."


def _not_ranked(failed: pd.DataFrame) -> str:
    first = failed.iloc[0]
    others = f" and {count_of(len(failed) - 1, 'other purifier')}" if len(failed) > 1 else ""
    return (
        f"The attacks on {first.purifier}{others} failed a check, so {'their' if others else 'its'} accuracy at "
        f"{threat(first.norm, first.budget)} is likely too high, and is not ranked."
    )


def robustness_findings(tables: Tables) -> list[str]:
    """Describe the most robust purifier at the largest budget, of those whose adaptive attacks passed the checks."""
    table = tables["evaluate_paper"]
    unseen, worst_cases = unseen_purifiers(table), table[table.attack == WORST_CASE]
    seen = worst_cases[~worst_cases.purifier.isin(unseen)]
    contenders = seen if len(seen) else worst_cases
    contenders = contenders[contenders.budget == contenders.budget.max()]
    failed, passed = contenders[contenders.failed_checks != ""], contenders[contenders.failed_checks == ""]
    found = [_not_ranked(failed)] if len(failed) else []
    found += _describe_best(tables, passed.sort_values("robust", ascending=False, kind="stable")) if len(passed) else []
    if unseen:
        named = unseen[0] + (f" or {count_of(len(unseen) - 1, 'other purifier')}" if len(unseen) > 1 else "")
        found.append(f"No attack of this run saw {named}, so what is left there is not a robust accuracy.")
    return found


def _describe_best(tables: Tables, ranked: pd.DataFrame) -> list[str]:
    """Describe the most robust purifier. `ranked` holds the purifiers' worst cases in descending order of accuracy."""
    table = tables["evaluate_paper"]
    best, is_tied = ranked.iloc[0], len(ranked) > 1 and ranked.robust.iloc[0] == ranked.robust.iloc[1]
    keeps = "keeps" if len(ranked) == 1 or is_tied else "keeps most:"
    found = [
        f"At {threat(best.norm, best.budget)}, {best.purifier} {keeps} {estimate(best, 'robust', percent)} of "
        f"{count_of(best.images)}, from {percent(best.clean)} without an attack."
    ]
    if is_tied:
        found.append(f"{ranked.purifier.iloc[1]} keeps as much, and none keeps more.")
    elif len(ranked) > 1 and "evaluate_paired" in tables:
        found += _advantage(tables, best, ranked.iloc[1])
    own, strongest = table[table.purifier == best.purifier], strongest_attack(table, best.purifier)
    attack = attack_label(strongest.attack, strongest.gradient)
    if "success" in table:
        found.append(
            f"{attack} reaches its target on {estimate(strongest, 'success', percent)} against {best.purifier}."
        )
    elif (own.budget == best.budget).sum() > 2:
        found.append(f"No attack on {best.purifier} leaves less than {attack}, at {percent(strongest.robust)}.")
    smallest = own[own.attack == WORST_CASE].sort_values("budget").iloc[0]
    if smallest.budget < best.budget and not smallest.failed_checks:
        found.append(f"At {threat(best.norm, smallest.budget)}, {best.purifier} keeps {percent(smallest.robust)}.")
    return found
