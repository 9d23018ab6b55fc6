"""Figures 4, 5 and 6: the gain of an injected perturbation."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from jaxpure.report.details import headline_rows
from jaxpure.report.displays import key_text
from jaxpure.report.drawing import Drawn, curve, grid, heat_map, legend_below, marks
from jaxpure.report.text import number, size_text
from jaxpure.runs.records import Tables

_POSITION = "Position q (0 is the first step)"
_HOLLOW_MARKERS = {"markerfacecolor": "none", "markersize": 4.5, "markeredgewidth": 0.6, "linewidth": 0.9}


def _by_horizon(table: pd.DataFrame, summary: pd.DataFrame) -> Figure:
    table = table.merge(headline_rows(summary)[["coupling", "horizon", "epsilon"]])
    figure, axes = grid(1, table.coupling.nunique(), 2.1)
    for axis, (coupling, group) in zip(axes.flat, table.groupby("coupling"), strict=True):
        for mark, (horizon, rows) in zip(marks(), group.groupby("horizon"), strict=False):
            curve(axis, rows, "q", "ratio", label=f"horizon {horizon}", **mark)
        title = f"{coupling.capitalize()} noise, {size_text(group.epsilon.iloc[0])}"
        axis.set(title=title, xlabel=_POSITION, ylabel="Gain R", ylim=(0, None))
    legend_below(figure)
    return figure


def _by_epsilon(table: pd.DataFrame) -> Figure:
    couplings, horizons = sorted(set(table.coupling)), sorted(set(table.horizon))
    # With one horizon the couplings are side by side. With more horizons, each coupling has a row.
    shape = (1, len(couplings)) if len(horizons) == 1 else (len(couplings), len(horizons))
    figure, axes = grid(*shape, 1.8, sharey="row" if len(horizons) > 1 else False)
    style = dict(zip(sorted(set(table.epsilon)), marks(), strict=False))
    for axis, ((coupling, horizon), group) in zip(axes.flat, table.groupby(["coupling", "horizon"]), strict=False):
        for epsilon, rows in group.groupby("epsilon"):
            curve(axis, rows, "q", "ratio", label=size_text(epsilon), **_HOLLOW_MARKERS, **style[epsilon])
        axis.set(title=f"{coupling.capitalize()} noise\nhorizon {horizon}", xlabel="Position q")
        if group.ratio.max() > 10 * group.ratio.min() > 0:
            axis.set_yscale("log")
    for axis in axes[:, 0]:
        axis.set_ylabel("Gain R")
    legend_below(figure)
    return figure


def _rho(summary: pd.DataFrame) -> Figure:
    figure, axes = grid(1, summary.coupling.nunique(), 0.9 + 0.25 * summary.horizon.nunique())
    for axis, (coupling, group) in zip(axes.flat, summary.groupby("coupling"), strict=True):
        table = group.pivot(index="horizon", columns="epsilon", values="rho")
        table.columns = [key_text("epsilon", epsilon) for epsilon in table.columns]
        heat_map(axis, table, number, vmin=0, vmax=max(summary.rho.max(), 1))
        axis.set(title=f"{coupling.capitalize()} noise", xlabel="Perturbation size ε", ylabel="Horizon")
    figure.colorbar(axes[0, 0].images[0], ax=axes, label="ρ = early / late", aspect=12)
    return figure


def injection_figures(tables: Tables) -> Iterator[Drawn]:
    """Draw the gain by position and by ε, and the ratio ρ of early to late gain."""
    table, summary = tables["injection"], tables["injection_summary"]
    caption = (
        "Figure 4. The gain R of a random perturbation (the change in the output divided by the perturbation's size "
        "ε) against the position q in the chain at which it is added, with 95% intervals."
    )
    if "independent" in set(table.coupling):
        caption += (
            " With independent noise, the perturbed and the unperturbed chain also differ in their later noise, so R "
            "includes the effect of that noise."
        )
    yield Drawn("figure04_injection", caption, _by_horizon(table, summary))
    caption = (
        "Figure 5. The gain R against the position q at which the perturbation is added, with one line for each "
        "perturbation size ε. Lines coincide where the change in the output is proportional to ε."
    )
    yield Drawn("figure05_epsilons", caption, _by_epsilon(table))
    if summary.rho.notna().any():
        caption = (
            "Figure 6. The gain of a perturbation in the first 30% of the chain divided by its gain in the last 30%. "
            "Where this ratio ρ is above 1, an early perturbation changes the output more than a late one."
        )
        yield Drawn("figure06_rho", caption, _rho(summary))
