"""An evaluation's tables, findings and figure."""

import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.evaluation.summaries import COMBINATION, SCORINGS, WORST_CASE
from jaxpure.report.drawing import Drawn, grid, legend_below, marks
from jaxpure.report.text import MISSING, Display, counted, estimate, number, percent
from jaxpure.runs.records import Tables

_COLUMNS = 3


def _count(value: Any) -> str:
    return MISSING if pd.isna(value) else f"{value:,}"


def _grouped(rows: list[list[str]]) -> list[list[str]]:
    """Each purifier is named once."""
    names_above = [None, *(row[0] for row in rows)]
    return [["" if name == above else name, *rest] for (name, *rest), above in zip(rows, names_above, strict=False)]


def _accuracies(table: pd.DataFrame) -> Iterator[Display]:
    first, robust = table.iloc[0], []
    for key, group in table.groupby(COMBINATION, sort=False):
        settings = [_count(group.iloc[0][name]) for name in ("iterations", "eot", "images")]
        robust.append([*key, *settings, *(estimate(row, "robust", percent) for _, row in group.iterrows())])
    threat = f"{'L∞' if first.norm == 'linf' else 'L2'} {first.budget:.4g}"
    header = [*COMBINATION, "steps", "EOT", "images", *SCORINGS]
    yield Display(
        "evaluate", f"Robust accuracy at {threat}, over {counted(first.draws, 'draw')}", header, _grouped(robust)
    )
    clean = [
        [name, _count(group.images.iloc[0]), *(estimate(row, "clean", percent) for _, row in group.iterrows())]
        for name, rows in table.groupby("purifier", sort=False)
        for group in [rows[rows.images == rows.images.max()].head(len(SCORINGS))]
    ]
    yield Display("evaluate_clean", "Clean accuracy", ["purifier", "images", *SCORINGS], clean)


def displays(tables: Tables) -> Iterator[Display]:
    """Robust and clean accuracy, cost, and how near the approximate gradients are to the exact one."""
    yield from _accuracies(tables["evaluate"])
    columns = {
        "defence_seconds": "defence (s)",
        "attack_seconds": "attack (s)",
        "time_ratio": "ratio",
        "modelled_ratio": "modelled ratio",
        "defence_calls": "defence calls",
        "attack_calls": "attack calls",
    }
    rows = [
        [*row[COMBINATION], *(number(row[name]) for name in columns)] for _, row in tables["evaluate_cost"].iterrows()
    ]
    title = "Cost per image; calls are those of the purifier's networks"
    yield Display("evaluate_cost", title, [*COMBINATION, *columns.values()], _grouped(rows))
    if "evaluate_gradient" in tables:
        rows = [
            [row.purifier, row.gradient, str(row.images), MISSING if pd.isna(row.cosine) else f"{row.cosine:.3f}"]
            for row in tables["evaluate_gradient"].itertuples()
        ]
        title = "Approximate gradients against the exact one, where that exists and is not zero"
        yield Display("evaluate_gradient", title, ["purifier", "gradient", "images", "median cosine"], _grouped(rows))
    if "evaluate_adjoint" in tables:
        rows = [
            [row.purifier, str(row.images), percent(row.error), percent(row.same_sign)]
            for row in tables["evaluate_adjoint"].itertuples()
        ]
        header = ["purifier", "images", "median relative error", "pixels of the same sign"]
        yield Display("evaluate_adjoint", "The adjoint gradient against the exact one", header, rows)


def findings(tables: Tables) -> list[str]:
    """For each purifier, the attack that left least."""
    found = []
    for name, rows in tables["evaluate"].query("scoring == 'mean'").groupby("purifier", sort=False):
        single = rows[rows.attack != WORST_CASE]
        row = single.loc[single.robust.idxmin()]
        strongest = ", the strongest here" if len(single) > 1 else ""
        blind = name != "none" and not any(GRADIENTS[gradient].adaptive for gradient in single.gradient)
        caveat = " No attack saw the purifier, so this is not a robust accuracy." if blind else ""
        found.append(
            f"{name}: {estimate(row, 'clean', percent)} clean and {estimate(row, 'robust', percent)} under "
            f"{row.attack} ({row.gradient}){strongest}, on {counted(row.images)}.{caveat}"
        )
    return found


def figures(tables: Tables, records: Tables) -> Iterator[Drawn]:
    """Accuracy against attack iteration, a panel for each purifier."""
    curves = tables["evaluate_curve"]
    groups = list(curves.groupby("purifier", sort=False))
    styles = {key: style for (key, _), style in zip(curves.groupby(COMBINATION[1:], sort=False), marks(), strict=False)}
    columns = min(_COLUMNS, len(groups))
    figure, axes = grid(-(-len(groups) // columns), columns, 2.0 if len(groups) <= columns else 1.4, sharey=True)
    for axis in axes.flat[len(groups) :]:
        axis.set_visible(False)
    for axis, (name, rows) in zip(axes.flat, groups, strict=False):
        for key, line in rows.groupby(COMBINATION[1:], sort=False):
            dashes = "-" if GRADIENTS[key[1]].adaptive else "--"
            label = "{} ({})".format(*key)
            axis.plot(line.iteration, line.in_loop_accuracy, dashes, markevery=0.15, label=label, **styles[key])
        title = textwrap.fill(name.replace(":", " "), 72 // columns, max_lines=3, placeholder="…")
        axis.set_title(title, parse_math=False)
        axis.set(ylim=(-0.03, 1.03), xlabel="Attack iteration")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axis in axes[:, 0]:
        axis.set_ylabel("In-loop accuracy")
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, 3)
    caption = (
        "Accuracy as each attack saw it, on its own draws and its own view of the defence: a classifier-only attack "
        "sees no purifier. A curve that is still falling at its end calls for more iterations."
    )
    with warnings.catch_warnings(action="ignore"):  # A name may use letters that the font lacks.
        yield Drawn("accuracy_by_iteration", caption, figure)
