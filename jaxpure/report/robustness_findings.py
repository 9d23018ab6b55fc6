"""An evaluation's findings, as a few short sentences."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.intervals import SIGNIFICANCE
from jaxpure.report.joining.measurements import ThreatKind
from jaxpure.report.paper_table import on_commonest_images
from jaxpure.report.robustness import deciding_pairs
from jaxpure.report.text import count_of, estimate, percent
from jaxpure.runs.records import Tables


def strongest_attack(table: pd.DataFrame, purifier: str, budget: float) -> pd.Series:
    """The row of `evaluate_paper` for the most successful attack on a purifier, at that budget or else its largest."""
    rows = table[(table.purifier == purifier) & (table.attack != WORST_CASE)]
    rows = rows[rows.budget == (budget if budget in set(rows.budget) else rows.budget.max())]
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


def _not_ranked(failed: pd.DataFrame, kind: ThreatKind) -> str:
    first = failed.iloc[0]
    others = f" and {count_of(len(failed) - 1, 'other purifier')}" if len(failed) > 1 else ""
    return (
        f"The attacks on {first.purifier}{others} failed a check, so {'their' if others else 'its'} accuracy at "
        f"{kind.title(first.budget)} is likely too high, and is not ranked."
    )


def robustness_findings(tables: Tables, kind: ThreatKind, budget: float) -> list[str]:
    """Describe the most robust purifier at that budget, of those whose adaptive attacks passed the checks."""
    table = tables["evaluate_paper"]
    worst_cases = table[(table.attack == WORST_CASE) & (table.budget == budget)]
    unseen, seen = list(worst_cases.purifier[~worst_cases.adaptive]), worst_cases[worst_cases.adaptive]
    contenders = on_commonest_images(seen if len(seen) else worst_cases)
    failed, passed = contenders[contenders.failed_checks != ""], contenders[contenders.failed_checks == ""]
    found = [_not_ranked(failed, kind)] if len(failed) else []
    if len(passed):
        found += _describe_best(tables, passed.sort_values("robust", ascending=False, kind="stable"), kind)
    if unseen:
        named = unseen[0] + (f" or {count_of(len(unseen) - 1, 'other purifier')}" if len(unseen) > 1 else "")
        found.append(f"No attack of this run saw {named}, so what is left there is not a robust accuracy.")
    if elsewhere := [name for name in seen.purifier if name not in set(contenders.purifier)]:
        found.append(f"At {kind.title(budget)}, results on other images are not ranked: {', '.join(elsewhere)}.")
    return found


def _describe_best(tables: Tables, ranked: pd.DataFrame, kind: ThreatKind) -> list[str]:
    """Describe the most robust purifier. `ranked` holds the purifiers' worst cases in descending order of accuracy."""
    table = tables["evaluate_paper"]
    best, is_tied = ranked.iloc[0], len(ranked) > 1 and ranked.robust.iloc[0] == ranked.robust.iloc[1]
    keeps = "keeps" if len(ranked) == 1 or is_tied else "keeps most:"
    found = [
        f"At {kind.title(best.budget)}, {best.purifier} {keeps} {estimate(best, 'robust', percent)} of "
        f"{count_of(best.images)}, from {percent(best.clean)} without an attack."
    ]
    if is_tied:
        found.append(f"{ranked.purifier.iloc[1]} keeps as much, and none keeps more.")
    elif len(ranked) > 1 and "evaluate_paired" in tables:
        found += _advantage(tables, best, ranked.iloc[1])
    own, strongest = table[table.purifier == best.purifier], strongest_attack(table, best.purifier, best.budget)
    attack = attack_label(strongest.attack, strongest.gradient)
    if "success" in table:
        found.append(
            f"{attack} reaches its target on {estimate(strongest, 'success', percent)} against {best.purifier}."
        )
    elif (own.budget == best.budget).sum() > 2:
        found.append(f"No attack on {best.purifier} leaves less than {attack}, at {percent(strongest.robust)}.")
    others = own[(own.attack == WORST_CASE) & (own.budget != best.budget) & (own.failed_checks == "") & own.adaptive]
    if len(others):
        listed = ", and ".join(f"{percent(row.robust)} at {kind.title(row.budget)}" for row in others.itertuples())
        found.append(f"{best.purifier} has a robust accuracy of {listed}.")
    return found
