"""Figures 10, 11 and 12: accuracy by horizon and under damping."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxpure.report import drawing
from jaxpure.report.displays import OUTCOMES_NOTE
from jaxpure.report.drawing import COUPLING_COLOURS, MARKERS, Drawn, errors, grid, heat_map, legend_below
from jaxpure.report.published import Published
from jaxpure.runs.records import Tables
from jaxpure.study.summaries import OUTCOMES

_TITLES = {"clean": "Clean accuracy", "attacked": "Attacked accuracy", "damage": "Damage", "both": "Both correct"}


def horizon_figures(tables: Tables, paper: Published) -> Iterator[Drawn]:
    """Draw the four outcomes against the horizon."""
    table = tables["horizon"]
    figure, axes = grid(1, 4, 1.8, sharey=True)
    for axis, name in zip(axes.flat, OUTCOMES, strict=True):
        if stated := [row[name] for row in paper.horizon.values()]:
            axis.plot(
                list(paper.horizon), stated, "D:", color="black", markerfacecolor="none", linewidth=0.8, label="paper"
            )
        for index, (coupling, rows) in enumerate(table.groupby("coupling")):
            style = {"color": COUPLING_COLOURS[coupling], "marker": MARKERS[index], "elinewidth": 0.7}
            shifted = rows.horizon + (2 * index - 1) * table.horizon.max() / 100
            axis.errorbar(shifted, rows[name], errors(rows, name), label=f"{coupling} noise", **style)
        axis.set(title=_TITLES[name], xlabel="Horizon")
    drawing.share_axis(axes[0, 0], "Share of images")
    legend_below(figure)
    caption = (
        "Figure 10. Accuracy after purification against the horizon (the noise level at which purification starts), "
        f"with 95% intervals. {OUTCOMES_NOTE} The points are shifted slightly sideways so that they do not overlap."
    )
    yield Drawn("figure10_horizon", caption, figure)


def _heat_maps(table: pd.DataFrame) -> Figure:
    groups = list(table.groupby(["coupling", "horizon"]))
    figure, axes = grid(len(groups), 3, 1.6)
    for row, ((coupling, horizon), group) in zip(axes, groups, strict=True):
        undamped = group.query("alpha == 1 and steps == 0")
        for axis, name in zip(row, OUTCOMES[1:], strict=True):
            cells = group.drop(undamped.index).pivot(index="alpha", columns="steps", values=name)
            limits = {"vmin": table[name].min() - 0.01, "vmax": table[name].max() + 0.01}
            heat_map(axis, cells, lambda value: f"{100 * value:.1f}", **limits)
            of_undamped = f"{100 * undamped[name].iloc[0]:.1f}" if undamped[name].notna().all() else "undefined"
            axis.set(title=f"{_TITLES[name]} (%)\nundamped: {of_undamped}", xlabel="Damped steps K")
        row[0].set_ylabel(f"{coupling.capitalize()} noise\nhorizon {horizon}\nFactor α")
    return figure


def _trade_off(table: pd.DataFrame) -> Figure:
    figure, axes = grid(table.horizon.nunique(), table.coupling.nunique(), 2.6, sharex=True, sharey=True)
    damage = Normalize(max(table.damage.fillna(0).min() - 0.01, 0), table.damage.fillna(0).max() + 0.01)
    for axis, ((horizon, coupling), group) in zip(axes.flat, table.groupby(["horizon", "coupling"]), strict=False):
        sizes = 15 + 120 * group.both**2
        points = axis.scatter(
            group.clean, group.attacked, sizes, group.damage.fillna(0), norm=damage, edgecolors="black", linewidths=0.4
        )
        for place, same in group.groupby(["clean", "attacked"]):
            names = [f"{row.steps}, {row.alpha:g}" if row.steps else "undamped" for row in same.itertuples()]
            axis.annotate("\n".join(names), place, (7, 0), textcoords="offset points", fontsize=6, va="center")
        axis.set(title=f"{coupling.capitalize()} noise, horizon {horizon}", xlabel=_TITLES["clean"])
        axis.margins(0.3)
        for side in (axis.xaxis, axis.yaxis):
            side.set_major_formatter(drawing.share_label)
    for axis in axes[:, 0]:
        axis.set_ylabel(_TITLES["attacked"])
    figure.colorbar(points, ax=axes, label="Damage", format=PercentFormatter(1))
    return figure


def damping_figures(tables: Tables) -> Iterator[Drawn]:
    """Draw each damping's outcomes as heat maps, and its clean against its attacked accuracy."""
    if "damping_paired" in tables:
        caption = (
            "Figure 11. Results in per cent when the first K updates of the chain are multiplied by the factor α. The "
            f"title of each panel gives the result of the undamped chain. {OUTCOMES_NOTE}"
        )
        yield Drawn("figure11_damping", caption, _heat_maps(tables["damping"]))
    caption = (
        "Figure 12. Accuracy on attacked images against accuracy on clean images, for each damping setting. A label "
        "gives the number of damped levels K and then the factor α. A larger marker means that more images are "
        "correctly classified in both versions. The colour is the damage: the share of correctly classified clean "
        "images that are misclassified after purification."
    )
    yield Drawn("figure12_trade_off", caption, _trade_off(tables["damping"]))
