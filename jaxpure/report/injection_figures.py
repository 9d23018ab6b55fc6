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
            curve(axis, rows, "q", "ratio", label=f"H = {horizon}", **mark)
        title = f"{coupling.capitalize()} noise, {size_text(group.epsilon.iloc[0])}"
        axis.set(title=title, xlabel=_POSITION, ylabel="Gain R", ylim=(0, None))
    legend_below(figure)
    return figure


def _by_epsilon(table: pd.DataFrame) -> Figure:
    couplings, horizons = sorted(set(table.coupling)), sorted(set(table.horizon))
    # With one horizon the couplings stand side by side; with more, each has a row.
    shape = (1, len(couplings)) if len(horizons) == 1 else (len(couplings), len(horizons))
    figure, axes = grid(*shape, 1.8, sharey="row" if len(horizons) > 1 else False)
    style = dict(zip(sorted(set(table.epsilon)), marks(), strict=False))
    for axis, ((coupling, horizon), group) in zip(axes.flat, table.groupby(["coupling", "horizon"]), strict=False):
        for epsilon, rows in group.groupby("epsilon"):
            curve(axis, rows, "q", "ratio", label=size_text(epsilon), **_HOLLOW_MARKERS, **style[epsilon])
        axis.set(title=f"{coupling.capitalize()}\nH = {horizon}", xlabel="Position q")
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
        axis.set(title=f"{coupling.capitalize()} noise", xlabel="Push ε", ylabel="Horizon H")
    figure.colorbar(axes[0, 0].images[0], ax=axes, label="ρ = early / late", aspect=12)
    return figure


def injection_figures(tables: Tables) -> Iterator[Drawn]:
    """Draw the gain by position and by ε, and the ratio ρ of early to late gain."""
    table, summary = tables["injection"], tables["injection_summary"]
    caption = "Figure 4. Gain R against the position of the push, with 95% intervals."
    yield Drawn("figure04_injection", caption, _by_horizon(table, summary))
    yield Drawn("figure05_epsilons", "Figure 5. Gain R for each size of push.", _by_epsilon(table))
    if summary.rho.notna().any():
        yield Drawn("figure06_rho", "Figure 6. The ratio ρ of early to late gain.", _rho(summary))
