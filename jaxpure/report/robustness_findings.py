"""An evaluation's findings, as a few short sentences."""

from collections.abc import Iterator

import pandas as pd

from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.verdicts import NOT_RUN
from jaxpure.intervals import SIGNIFICANCE
from jaxpure.report.joining.measurements import ThreatKind
from jaxpure.report.paper_table import on_commonest_images
from jaxpure.report.robustness import deciding_pairs
from jaxpure.report.text import count_of, estimate, percent
from jaxpure.runs.records import Tables

_FEW_IMAGES = 30
"""An accuracy on fewer images than this is described as a rough estimate."""


def _named(purifier: str) -> str:
    """Quote a defence's name, since a name such as none or masked would otherwise read as a word of the sentence."""
    return "the classifier alone (“none”)" if purifier == "none" else f"“{purifier}”"


def strongest_attack(table: pd.DataFrame, purifier: str, budget: float) -> pd.Series:
    """The row of `evaluate_paper` for the most successful attack on a purifier, at that budget or else its largest."""
    rows = table[(table.purifier == purifier) & (table.attack != WORST_CASE)]
    rows = rows[rows.budget == (budget if budget in set(rows.budget) else rows.budget.max())]
    return rows.loc[rows.success.fillna(0).idxmax() if "success" in rows else rows.robust.idxmin()]


def _advantage(tables: Tables, best: pd.Series, second: pd.Series, kind: ThreatKind) -> Iterator[str]:
    pairs, names = deciding_pairs(tables), [best.purifier, second.purifier]
    pairs = pairs[pairs.purifier.isin(names) & pairs.other.isin(names) & (pairs.budget == best.budget)]
    # If the two purifiers met different attacks, no single comparison is that of their worst cases.
    table = tables["evaluate_paper"]
    rows = table[table.purifier.isin(names) & (table.budget == best.budget)]
    if len(pairs) != 1 or (pairs.attack.iloc[0] != WORST_CASE and len(rows) > 4):
        return
    pair = pairs.iloc[0]
    ahead = pair.difference if pair.purifier == best.purifier else -pair.difference
    threat, leader = kind.title(best.budget), _named(best.purifier)
    rival = f"the next best defence, {_named(second.purifier)}"
    shared = f"on the {count_of(pair.images)} that they share"
    if ahead <= 0:
        yield f"At {threat}, {leader} has no advantage over {rival}, {shared}."
        return
    verdict = "significant" if pair.p_holm < SIGNIFICANCE else "not significant"
    size = f"{100 * ahead:.1f} percentage points" + f" {shared}" * bool(best.images != second.images)
    yield (
        f"At {threat}, the advantage of {leader} over {rival}, is {size}, which is {verdict} "
        f"(p = {pair.p_holm:.2g} after the Holm correction)."
    )


def _not_ranked(failed: pd.DataFrame, kind: ThreatKind) -> str:
    first = failed.iloc[0]
    others = f" and {count_of(len(failed) - 1, 'other defence')}" if len(failed) > 1 else ""
    return (
        f"At {kind.title(first.budget)}, the attacks on {_named(first.purifier)}{others} failed a check of their "
        f"strength. The reported accuracy of {'these defences' if others else 'this defence'} is therefore likely too "
        "high, and is not ranked."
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
        others = f" or {count_of(len(unseen) - 1, 'other defence')}" if len(unseen) > 1 else ""
        found.append(
            f"At {kind.title(budget)}, no attack on {_named(unseen[0])}{others} had access to the purifier in this "
            "run. The accuracy under such a non-adaptive attack is not a robust accuracy."
        )
    if elsewhere := [name for name in seen.purifier if name not in set(contenders.purifier)]:
        found.append(
            f"At {kind.title(budget)}, these defences are not ranked, because they were measured on different images "
            f"from the others: {', '.join(map(_named, elsewhere))}."
        )
    return found


def _headline(ranked: pd.DataFrame, kind: ThreatKind) -> str:
    best = ranked.iloc[0]
    measure = "robust accuracy" if best.adaptive else "accuracy under attack"
    threat, name = kind.title(best.budget), _named(best.purifier)
    value = f"{estimate(best, 'robust', percent)} on {count_of(best.images)}"
    if len(ranked) == 1:
        text = f"At {threat}, the {measure} of {name} is {value}."
    else:
        tied = " and ".join(map(_named, ranked.purifier[ranked.robust == best.robust].iloc[1:]))
        tie = f", tied with {tied}" if tied else ""
        text = f"At {threat}, {name} has the highest {measure} of the {len(ranked)} ranked defences{tie}: {value}."
    text += f" The clean accuracy of {name} is {percent(best.clean)}."
    return text + " With so few images, these are only rough estimates." * bool(best.images < _FEW_IMAGES)


def _unchecked_eot(checks: pd.DataFrame, best: pd.Series, kind: ThreatKind) -> Iterator[str]:
    """Say so if the eot check alone was skipped, as it is after a short attack, whose few EOT samples need it most."""
    own = checks[(checks.purifier == best.purifier) & (checks.budget == best.budget)]
    if set(own.result[own.check == "eot"]) == {NOT_RUN} and "passed" in set(own.result):
        yield (
            f"At {kind.title(best.budget)}, jaxpure did not check whether more EOT samples would strengthen the attack "
            f"on {_named(best.purifier)}, because that check would cost too much beside such a short attack. A higher "
            "--eot may lower this accuracy."
        )


def _describe_best(tables: Tables, ranked: pd.DataFrame, kind: ThreatKind) -> list[str]:
    """Describe the most robust purifier. `ranked` holds the purifiers' worst cases in descending order of accuracy."""
    table = tables["evaluate_paper"]
    best, is_tied = ranked.iloc[0], len(ranked) > 1 and ranked.robust.iloc[0] == ranked.robust.iloc[1]
    threat, name = kind.title(best.budget), _named(best.purifier)
    found = [_headline(ranked, kind)]
    if len(ranked) > 1 and not is_tied and "evaluate_paired" in tables:
        found += _advantage(tables, best, ranked.iloc[1], kind)
    own, strongest = table[table.purifier == best.purifier], strongest_attack(table, best.purifier, best.budget)
    attack = attack_label(strongest.attack, strongest.gradient)
    if "success" in table:
        found.append(
            f"At {threat}, the most successful attack on {name} is {attack}. It obtains the target class on "
            f"{estimate(strongest, 'success', percent)} of the images of other classes."
        )
    elif (own.budget == best.budget).sum() > 2:
        found.append(
            f"At {threat}, no single attack on {name} is stronger than {attack}, under which the accuracy is "
            f"{percent(strongest.robust)}."
        )
    others = own[(own.attack == WORST_CASE) & (own.budget != best.budget) & (own.failed_checks == "") & own.adaptive]
    if len(others):
        listed = ", and ".join(f"{percent(row.robust)} at {kind.title(row.budget)}" for row in others.itertuples())
        found.append(f"At other budgets, {name} has a robust accuracy of {listed}.")
    return [*found, *_unchecked_eot(tables["evaluate_checks"], best, kind)]
