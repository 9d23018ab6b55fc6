"""An evaluation's leaderboard entries, made from its records. Each lists its own departures from the protocol."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import pandas as pd

from jaxpure.attacks.gradients import FROM_A_FILE, RACED
from jaxpure.evaluation import standard
from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.verdicts import NOT_RUN
from jaxpure.names import name_in
from jaxpure.report.joining.measurements import length_asked_for
from jaxpure.report.joining.models import StoredModel
from jaxpure.report.joining.results import JoinedEvaluations, ThreatResults
from jaxpure.report.joining.rows import Row
from jaxpure.report.leaderboard.command import repeating_command
from jaxpure.report.leaderboard.entry_files import Accuracy, Check, Cost, Departure, Entry
from jaxpure.settings import as_text

THREAT_MODELS = {"linf": "Linf", "l2": "L2"}
"""RobustBench's name for each norm."""
_NO_WEIGHTS = hashlib.sha256().hexdigest()
"""The hash of a function that has captured its weights, and so shows none."""


def _finite(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _accuracy(result: pd.Series, side: str) -> Accuracy:
    """An accuracy with its interval. A single image has no interval, so it gets [0, 1]."""
    value, low, high = (round(float(result[side + suffix]), 6) for suffix in ("", "_low", "_high"))
    return Accuracy(value, 0.0, 1.0) if math.isnan(low) else Accuracy(value, min(low, value), max(high, value))


def _main_attack(results: pd.DataFrame) -> pd.Series:
    """The protocol's attack if the row met it, and among those the one with the most images and iterations."""
    attacks = results[results.attack != WORST_CASE].assign(is_standard=lambda own: own.gradient == RACED)
    return attacks.sort_values(["is_standard", "images", "iterations", "eot"], na_position="first").iloc[-1]


def _own_settings(purifier: StoredModel, budget: float, main: pd.Series) -> dict[str, Any]:
    """The settings that one row was measured with. The folder stores those of its latest command, which may differ."""
    settings, records = purifier.run.settings, purifier.run.records["evaluate"]
    records = records[records.purifier == purifier.name]
    budgets, records = sorted(set(records.budget[records.budget <= budget])), records[records.budget == budget]
    is_file = records.gradient == FROM_A_FILE
    return settings | {
        "images": int(main.images),
        "budget": budgets,
        "seed": sorted(map(int, set(records.seed))),
        "attack": list(dict.fromkeys(records.attack[~is_file])),
        "attacked": list(dict.fromkeys(records.attack[is_file])),
        "gradient": list(dict.fromkeys(records.gradient[~is_file & (records.gradient != RACED)])),
    }


def _departures(
    settings: Mapping[str, Any], digest: str, main: pd.Series, results: pd.DataFrame, checks: list[Check]
) -> list[Departure]:
    settings = {**settings, "budget": settings["budget"][-1]}
    if main.gradient == RACED and settings["max_calls"]:  # The cap is the departure, and not the length that it gave.
        settings |= {"attack": [standard.ATTACK]} | length_asked_for(main.attack, settings)
    elif main.gradient == RACED:  # The attack's name may have set its length too.
        eot = int(main.eot) if main.draws > 1 or main.eot > 1 else settings["eot"]
        settings |= {"attack": [standard.ATTACK], "iterations": int(main.iterations), "eot": eot}
    attacks = sorted(attack_label(*key) for key in zip(results.attack, results.gradient, strict=True))
    values = settings | {
        "data": f"SHA-256 {digest[:12]}",
        "attack": [each for each in attacks if WORST_CASE not in each],
    }
    found = [Departure(key, as_text(values[key]), own) for key, own in standard.departures(settings, digest).items()]
    label = attack_label(main.attack, main.gradient)
    if not_run := [check.check for check in checks if check.result == NOT_RUN and check.attack == label]:
        found.append(Departure("checks", f"{', '.join(not_run)} not run", "all are run"))
    return found


def _hashes(purifier: StoredModel) -> dict[str, str | None]:
    inputs = purifier.run.description["inputs"]
    identities = {"classifier": inputs["classifier"], "score": purifier.score, "purifier": purifier.identity}
    hashes = {
        name: own["sha256"] for name, own in (identities | {"data": inputs["data"]}).items() if "sha256" in (own or ())
    }
    return {name: None if digest == _NO_WEIGHTS else digest for name, digest in hashes.items()}


def _cost(costs: pd.DataFrame, device: str) -> Cost:
    by_attack = costs.groupby(["attack", "gradient"])[["attack_seconds", "attack_calls"]].mean()
    defence = costs.defence_seconds.median(), costs.defence_calls.median()
    return Cost(device, *map(_finite, (*defence, *by_attack.sum(skipna=False))))


def _entry(found: ThreatResults, row: Row, budget: float) -> Entry:
    (purifier,), digest = row.purifiers, row.data[0]
    results, checks_table, costs = (
        table[(table.purifier == row.name) & (table.budget == budget)]
        for table in map(found.tables.__getitem__, ("evaluate_paper", "evaluate_checks", "evaluate_cost"))
    )
    main, worst = _main_attack(results), results[results.attack == WORST_CASE].iloc[0]
    result = worst if worst.images == main.images and worst.seeds == main.seeds else main
    settings, description = _own_settings(purifier, budget, main), purifier.run.description
    checks = [
        Check(attack_label(each.attack, each.gradient), each.check, each.result, _finite(each.value))
        for each in checks_table.itertuples()
    ]
    attacks = ", ".join(dict.fromkeys(map(name_in, (*settings["attack"], *settings["attacked"]))))
    has_label = StoredModel.classifier_of(purifier.run).has_label
    return Entry(
        name=row.short_purifier,
        number_forward_passes=purifier.ensemble,
        dataset=standard.benchmark_data(settings, digest) or PurePath(settings["data"]).name,
        architecture=row.classifier if has_label else PurePath(row.short_classifier).name,
        eps=as_text(budget),
        clean_acc=f"{100 * result.clean:.2f}",
        reported=f"{100 * result.robust:.2f}",
        autoattack_acc=f"{100 * result.robust:.2f}",
        footnote=f"The robust accuracy was measured with jaxpure, on {result.images:,} images, under: {attacks}.",
        unreliable=bool(result.failed_checks) or not result.adaptive,
        threat_model=THREAT_MODELS[found.kind.norm],
        protocol_version=settings["protocol_version"],
        classifier=row.classifier,
        purifier=row.purifier,
        precision=description["precision"]["evaluation"],
        images=int(result.images),
        clean=_accuracy(result, "clean"),
        robust=_accuracy(result, "robust"),
        adaptive=bool(result.adaptive),
        checks=checks,
        failed_checks=list(filter(None, result.failed_checks.split(", "))),
        warnings=result.warning,
        cost=_cost(costs, description["device"]["kind"]),
        sha256=_hashes(purifier),
        versions=description["versions"],
        departures=_departures(settings, digest, main, results, checks),
        command=repeating_command(settings, purifier),
    )


def entries_of(joined: JoinedEvaluations) -> Iterator[Entry]:
    """An entry for each row and budget of one folder's evaluation."""
    for found in joined.threats:
        for name, budget in found.tables["evaluate_paper"][["purifier", "budget"]].drop_duplicates().to_numpy():
            yield _entry(found, joined.rows[name], budget)
