"""Figures of the gains found by differentiation."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jaxpure.protocols import Sides
from jaxpure.report import drawing
from jaxpure.report.drawing import LEVEL_LABEL, Drawn, curve, errors, grid, legend_below, picture, show
from jaxpure.report.text import number
from jaxpure.runs.records import Tables


def _gains(table: pd.DataFrame) -> Figure:
    figure, axes = grid(table.horizon.nunique(), 2, 2.3, width_ratios=(4, 3))
    for (gain, margin), (horizon, rows) in zip(axes, table.groupby("horizon"), strict=True):
        gain.axhline(1, color="black", linewidth=0.7)
        curve(gain, rows, "t", "rms_gain", color=drawing.BLUE, label="random direction")
        curve(gain, rows, "t", "adversarial_gain", color=drawing.ORANGE, linestyle="--", label="PGD direction")
        if len(worst := rows.dropna(subset="worst_gain")):
            style = {"fmt": "s", "color": drawing.VERMILION, "capsize": 2}
            gain.errorbar(
                worst.t, worst.worst_gain, errors(worst, "worst_gain"), label="most amplified direction", **style
            )
        gain.set(title=f"Gain to the output, horizon {horizon}", xlabel=LEVEL_LABEL, ylabel="Gain", yscale="log")
        gain.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        gain.yaxis.set_major_formatter("{x:g}")
        curve(margin, rows, "t", "margin_gradient", color=drawing.GREEN)
        margin.set(
            title="Effect on the decision",
            xlabel="Noise level t",
            ylabel="Norm of the margin's gradient",
            ylim=(0, None),
        )
        gain.invert_xaxis()
        margin.invert_xaxis()
    legend_below(figure)
    return figure


def _frequencies(table: pd.DataFrame) -> Figure:
    figure, axes = grid(table.horizon.nunique(), 1, 2.0)
    reach = float(np.exp(np.abs(np.log(table.gain.clip(lower=1e-3))).max()))
    for axis, (horizon, group) in zip(axes.flat, table.groupby("horizon"), strict=True):
        cells = group.pivot(index="frequency", columns="t", values="gain")
        mesh = axis.pcolormesh(
            cells.columns, cells.index + 1 / 32, cells, norm=LogNorm(1 / reach, reach), cmap="PuOr_r", rasterized=True
        )
        axis.set(title=f"Horizon {horizon}", xlabel=LEVEL_LABEL, ylabel="Frequency (cycles per pixel)")
        axis.invert_xaxis()
    bar = figure.colorbar(mesh, ax=axes, label="Root-mean-square gain", ticks=LogLocator(subs=(1, 3)), format="{x:g}")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure


def _directions(table: pd.DataFrame, sides: Sides | None) -> Figure:
    groups = list(table.groupby(["horizon", "image"], sort=False))
    figure, axes = grid(len(groups), 1 + 2 * max(len(group) for _, group in groups), 1.0)
    for row, ((horizon, image), group) in zip(axes, groups, strict=True):
        show(row[0], picture(group.input.iloc[0], sides))
        row[0].set_title(f"image {image}\nhorizon {horizon}", fontsize=7)
        for index, found in enumerate(group.sort_values("t", ascending=False).itertuples()):
            titles = (f"direction\nt = {found.t}", f"output\ngain {number(float(np.linalg.norm(found.effect)))}")
            for axis, flat, title in zip(row[1 + 2 * index :], (found.direction, found.effect), titles, strict=False):
                show(axis, 0.5 + picture(flat, sides) / max(2 * np.abs(flat).max(), 1e-30))
                axis.set_title(title, fontsize=7)
    return figure


def sensitivity_figures(tables: Tables, records: Tables, sides: Sides | None = None) -> Iterator[Drawn]:
    """Draw the gains by level and by frequency, and the most amplified directions if they were recorded."""
    caption = (
        "Left: the gain of a perturbation that is added at noise level t, which is its size at the output divided by "
        "its size at t. Above the line at 1, the chain amplifies the perturbation. Right: how strongly a perturbation "
        "at level t can change the classifier's margin (the logit of the true class minus the largest other logit). "
        "Bands and bars are 95% intervals."
    )
    yield Drawn("sensitivity_gains", caption, _gains(tables["sensitivity"]))
    caption = (
        "The gain of a random perturbation that is added at noise level t, within each band of spatial frequency. The "
        "chain amplifies the orange bands (a gain above 1) and shrinks the purple ones."
    )
    yield Drawn("sensitivity_frequencies", caption, _frequencies(tables["sensitivity_bands"]))
    if "sensitivity_directions" in records:
        caption = (
            "Each row shows an input image and then, for each noise level t, the perturbation that the chain amplifies "
            "most (direction) and the change that it causes in the output. Perturbations and changes are scaled to "
            "full contrast."
        )
        yield Drawn("sensitivity_directions", caption, _directions(records["sensitivity_directions"], sides))
