"""An evaluation's figures."""

import collections
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.ticker import FixedLocator, MaxNLocator

from jaxpure.attacks.gradients import mode_named
from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.names import AN_OBJECT, name_in, without_option
from jaxpure.report import drawing
from jaxpure.report.drawing import VERMILION, Drawn, PictureSheet, curve, grid, legend_below, marks, picture, share_axis
from jaxpure.report.joining.measurements import ThreatKind
from jaxpure.report.joining.results import ThreatResults
from jaxpure.report.joining.rows import Row
from jaxpure.report.robustness_findings import strongest_attack
from jaxpure.settings import as_text

_COLUMNS, _MOST_PICTURED_PURIFIERS, _PICTURES_IN_A_ROW = 3, 4, 6


def _label(name: str, width: int = 44, lines: int = 2) -> str:
    """Wrap and escape a name, so that matplotlib neither parses it as mathematics nor hides it from the legend."""
    wrapped = textwrap.fill(name.replace(":", " "), width, max_lines=lines, placeholder="…").replace("$", r"\$")
    return f" {wrapped}" if wrapped.startswith("_") else wrapped


def _by_budget(worst_cases: pd.DataFrame, kind: ThreatKind) -> Iterator[Drawn]:
    if worst_cases.budget.nunique() < 2:
        return
    figure, axes = grid(1, 1, 2.2 + 0.08 * worst_cases.purifier.nunique())
    axis, budgets = axes[0, 0], sorted({0.0, *worst_cases.budget})
    for (name, rows), style in zip(worst_cases.groupby("purifier", sort=False), marks(), strict=False):
        clean = (
            rows[["clean", "clean_low", "clean_high"]].head(1).rename(columns=lambda c: c.replace("clean", "robust"))
        )
        rows = pd.concat([clean.assign(budget=0.0), rows]).drop_duplicates("budget", keep="last").sort_values("budget")
        curve(axis, rows, "budget", "robust", label=_label(name), **style)
    ticks = budgets[:: -(-len(budgets) // 9)]
    axis.set_xticks(ticks, map(as_text, ticks))
    axis.set_xlabel(f"Budget ({kind.title()})")
    share_axis(axis, "Accuracy")
    legend_below(figure, 2)
    caption = (
        "Robust accuracy against the attacker's budget, with 95% intervals. Each image meets the attack that is "
        "strongest against it (the worst case). The value at a budget of 0 is the clean accuracy."
    )
    yield Drawn("accuracy_by_budget", caption, figure)


def _ablations(rows: Sequence[Row]) -> dict[str, dict[str, dict[str, float]]]:
    """For each option, the series of rows that differ only in its value, as a mapping from row name to value."""
    alike: dict[tuple[Any, ...], list[Row]] = collections.defaultdict(list)
    for row in rows:
        purifier = row.purifiers[0]
        method = purifier.method or name_in(purifier.name if AN_OBJECT in purifier.source else purifier.source)
        for option, value in purifier.options.items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                others = repr(sorted(item for item in purifier.options.items() if item[0] != option))
                score = purifier.score and purifier.score["sha256"]
                alike[option, row.classifier, row.image_set, method, others, score].append(row)
    found: dict[str, dict[str, dict[str, float]]] = collections.defaultdict(dict)
    for (option, *_), own in alike.items():
        values = {row.name: row.purifiers[0].options[option] for row in own}
        if len(set(values.values())) == len(own) > 1:
            names = [row.name.replace(row.short_purifier, without_option(row.short_purifier, option)) for row in own]
            found[option][" / ".join(dict.fromkeys(names))] = values
    return found


def _by_option(option: str, series: Mapping[str, Mapping[str, float]], worst: pd.DataFrame, threat: str) -> Drawn:
    """Draw one option's ablations. `worst` has the rows' worst cases under that `threat`, by name."""
    figure, axes = grid(1, 3, 2.0 + 0.08 * len(series), sharey=True)
    clean, robust, both = axes[0]
    for (name, values), style in zip(series.items(), marks(), strict=False):
        own = worst.loc[list(values)].assign(value=values.values()).sort_values("value")
        curve(clean, own, "value", "clean", label=_label(name), **style)
        curve(robust, own, "value", "robust", **style)
        both.plot(own.clean, own.robust, **style)
        for row in own.iloc[[0, -1]].itertuples():
            place, colour = (row.clean, row.robust), style["color"]
            both.annotate(f"{row.value:g}", place, (3, 3), textcoords="offset points", fontsize=6, color=colour)
    ticks = sorted({value for values in series.values() for value in values.values()})
    for axis, title in ((clean, "Clean"), (robust, f"Robust at {threat}")):
        axis.set(title=title, xlabel=_label(option))
        axis.xaxis.set_major_locator(FixedLocator(ticks, nbins=4))
    both.set(title="Robust against clean", xlabel="Clean accuracy")
    both.margins(x=0.2)
    both.xaxis.set_major_locator(MaxNLocator(4))
    both.xaxis.set_major_formatter(drawing.share_label)
    share_axis(clean, "Accuracy")
    legend_below(figure, 2)
    caption = (
        f"The effect of the purifier's option {option} on clean accuracy (left) and on robust accuracy at {threat} "
        "(middle), with 95% intervals. Each image meets the attack that is strongest against it (the worst case). "
        f"Right: robust against clean accuracy, with the value of {option} at both ends of each line."
    )
    is_taken = option in ("budget", "iteration")
    return Drawn(f"accuracy_by_{'option_' * is_taken}{option}", caption, figure)


def _by_iteration(curves: pd.DataFrame, kind: ThreatKind, budget: float) -> Iterator[Drawn]:
    if curves.empty:
        return
    smallest = curves.groupby("purifier").budget.min()
    shown = curves.groupby("purifier").budget.transform(lambda own: budget if budget in set(own) else own.max())
    curves = curves[curves.budget == shown]
    has_smaller = (curves.budget > curves.purifier.map(smallest)).any()
    groups, attack = list(curves.groupby("purifier", sort=False)), ["attack", "gradient"]
    styles = {key: style for (key, _), style in zip(curves.groupby(attack, sort=False), marks(), strict=False)}
    columns = min(_COLUMNS, len(groups))
    figure, axes = grid(-(-len(groups) // columns), columns, 2.0 if len(groups) <= columns else 1.7, sharey=True)
    for axis in axes.flat[len(groups) :]:
        axis.set_visible(False)
    for axis, (name, rows) in zip(axes.flat, groups, strict=False):
        for key, of_seeds in rows.groupby(attack, sort=False):
            line = of_seeds.groupby("iteration").in_loop_accuracy.mean()
            dashes = "-" if mode_named(key[1]).adaptive else "--"
            axis.plot(line, dashes, markevery=0.15, label=_label(attack_label(*key)), **styles[key])
        axis.set(
            title=f"{_label(name, 72 // columns, 3)}\n{kind.title(rows.budget.iloc[0])}", xlabel="Attack iteration"
        )
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if not rows.iteration.any():  # Around a single point the ticks would be fractions of an iteration.
            axis.set_xlim(-0.05, 1.05)
    for axis in axes[:, 0]:
        share_axis(axis, "Accuracy during\nthe attack")
    legend_below(figure, 3)
    caption = (
        "The accuracy that each attack measured for itself while it ran. This can differ from the final robust "
        "accuracy, because an attack uses its own noise samples and may approximate the defence. An attack on the "
        "classifier alone (dashed) omits the purifier, while auto evaluates its best images on the real defence. "
        "If a curve is still decreasing at its end, the attack needs more iterations."
    )
    carried = (
        " Images that were already broken at a smaller budget count as broken from the start." if has_smaller else ""
    )
    yield Drawn("accuracy_by_iteration", caption + carried, figure)


def _examples(found: ThreatResults, rows: Sequence[Row]) -> Iterator[Drawn]:
    """Draw some of the `rows`, which are on the same images."""
    table, pictures = found.tables["evaluate_paper"], found.records["evaluate_pictures"]
    shown: list[tuple[pd.Series, pd.DataFrame]] = []
    keys = ["purifier", "attack", "gradient", "budget"]
    for row in sorted(rows, key=lambda row: row.is_bare):
        result = strongest_attack(table, row.name, found.budgets[0])
        own = pictures[(pictures[keys] == result[keys]).all(axis=1)]
        if len(own) and not (shown and row.is_bare):
            shown.append((result, own.drop_duplicates("image")))
    if not (shown := shown[:_MOST_PICTURED_PURIFIERS]):
        return
    clean, sides = max((own for _, own in shown), key=len), rows[0].purifiers[0].run.description.get("image_sides")
    strips = [("clean", "clean", clean)]
    for result, own in shown:
        threat = found.kind.title(result.budget).replace(", ", ",\n")
        strips += [
            ("attacked", f"attacked by\n{_label(result.attack, 16)}\n{threat}", own),
            ("purified", f"purified by\n{_label(result.purifier, 16, 4)}", own),
        ]
    sheet = PictureSheet(len(strips), _PICTURES_IN_A_ROW)
    for place, (stage, heading, own) in enumerate(strips):
        sheet.name_row(place, heading)
        for column, (_, record) in zip(range(_PICTURES_IN_A_ROW), own.iterrows(), strict=False):
            is_correct = record[f"{stage}_class"] == record.clean_class
            style = {"color": "black" if is_correct else VERMILION, "style": "normal" if is_correct else "italic"}
            sheet.add(place, column, picture(record[stage], sides) / 255, record[f"{stage}_name"][:16], **style)
    caption = (
        "The top row shows the first clean images with their true labels. Two rows follow for each of up to four "
        "purifiers: the images from the strongest attack on it, with the class that the classifier alone predicts, and "
        "the same images after one run of the purifier, with the class that is then predicted. Incorrect classes are "
        "in orange italics."
    )
    yield Drawn("examples", caption, sheet.figure)


def robustness_figures(found: ThreatResults, rows: Mapping[str, Row]) -> Iterator[Drawn]:
    """Draw the figures that there are results for. A figure for a single budget uses the first of `budgets`."""
    table, budget = found.tables["evaluate_paper"], found.budgets[0]
    worst_cases = table[table.attack == WORST_CASE]
    yield from _by_budget(worst_cases, found.kind)
    at_budget = worst_cases[worst_cases.budget == budget].set_index("purifier")
    ablations = _ablations([rows[name] for name in at_budget.index])
    for option, series in ablations.items():
        yield _by_option(option, series, at_budget, found.kind.title(budget))
    yield from _by_iteration(found.tables["evaluate_curve"], found.kind, budget)
    if "evaluate_pictures" in found.records:
        # The last row of an ablation represents the others.
        others = {name for series in ablations.values() for values in series.values() for name in list(values)[:-1]}
        measured = [rows[name] for name in table.purifier.unique() if name not in others]
        image_set = min(row.image_set for row in measured)
        yield from _examples(found, [row for row in measured if row.image_set == image_set])
