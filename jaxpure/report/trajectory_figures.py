"""Figures 2, 3, 7, 8 and 9: the distance between clean and attacked chains."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxpure.protocols import Sides
from jaxpure.report import drawing
from jaxpure.report.drawing import COUPLING_COLOURS, Drawn, curve, errors, grid, legend_below, picture, show
from jaxpure.report.published import Published
from jaxpure.report.text import count_of, number
from jaxpure.runs.records import Tables
from jaxpure.study.summaries import wide

_PAIR = ["coupling", "horizon"]
_THIN_BLACK = {"color": "black", "linewidth": 0.9}


def _strips(states: pd.DataFrame, sides: Sides | None) -> Figure:
    groups = list(states.groupby(_PAIR))
    figure = Figure((drawing.WIDTH, 2.65 * len(groups)), layout="constrained")
    for panel, ((coupling, horizon), group) in zip(
        figure.subfigures(len(groups), squeeze=False).flat, groups, strict=True
    ):
        group = group.sort_values("t", ascending=False)
        clean, attacked = (np.stack([picture(flat, sides) for flat in group[name]]) for name in ("clean", "attacked"))
        difference = np.abs(clean - attacked)
        gaps, scale = (np.sqrt(np.square(difference).sum((1, 2, 3))), max(np.percentile(difference, 99.5), 1e-12))
        axes = panel.subplots(3, len(group), squeeze=False)
        rows = {
            "clean": (clean + 1) / 2,
            "attacked": (attacked + 1) / 2,
            f"|difference|\n× {number(2 / scale)}": difference / scale,
        }
        for row, (label, images) in zip(axes, rows.items(), strict=True):
            for axis, image in zip(row, images, strict=True):
                show(axis, image)
            row[0].set_ylabel(label, fontsize=7)
        for column, t, gap in zip(axes.T, group.t, gaps, strict=True):
            column[0].set_title(f"t = {t}", fontsize=7, pad=2)
            column[2].set_xlabel(f"d = {number(gap)}", fontsize=7, labelpad=2)
        axes[2, gaps.argmax()].spines[:].set(visible=True, color=drawing.VERMILION, linewidth=2.5)
        panel.suptitle(f"{coupling.capitalize()} noise, horizon {horizon}")
    return figure


def _mean_distance(tables: Tables, paper: Published) -> Figure:
    table = tables["trajectory"]
    figure, axes = grid(table.horizon.nunique(), table.coupling.nunique(), 2.3)
    for axis, ((horizon, coupling), rows) in zip(axes.flat, table.groupby(["horizon", "coupling"]), strict=False):
        colour = COUPLING_COLOURS[coupling]
        axis.fill_between(
            rows.t, rows["median"], rows.p90, color="0.82", linewidth=0, label="median to 90th percentile"
        )
        curve(axis, rows, "t", "mean", color=colour, label=f"mean, {coupling} noise")
        if "trajectory_control" in tables:
            control = tables["trajectory_control"].query("coupling == @coupling and horizon == @horizon")
            axis.plot(control.t, control["mean"], linestyle=(0, (3, 3)), label="control: no attack", **_THIN_BLACK)
        if stated := paper.trajectory.get(horizon):
            points = [horizon, stated["peak_t"], 0], [stated[name] for name in ("first", "peak", "final")]
            axis.plot(*points, "D", color="black", markerfacecolor="none", markersize=4.5, label="paper")
        peak = rows.loc[rows["mean"].idxmax()]
        axis.plot(peak.t, peak["mean"], "v", color=colour, markersize=5)
        note = f"max {number(peak['mean'])} at t = {peak.t}"
        axis.annotate(note, (peak.t, peak["mean"]), (6, 8), textcoords="offset points", fontsize=7)
        title = f"{coupling.capitalize()} noise\nhorizon {horizon}, {count_of(peak.images, 'image pair')}"
        axis.set(title=title, xlabel=drawing.LEVEL_LABEL, ylabel="Distance $d_t$ (L2)")
        axis.margins(y=0.12)
        axis.set_ylim(bottom=-0.03 * axis.get_ylim()[1])
        axis.invert_xaxis()
    legend_below(figure, 3)
    return figure


def _distribution(tables: Tables, records: pd.DataFrame) -> Figure:
    groups = list(tables["trajectory"].groupby(_PAIR))
    figure, axes = grid(len(groups), 3, 1.75, width_ratios=(3, 4, 4))
    for (bars, histogram, curves), ((coupling, horizon), rows) in zip(axes, groups, strict=True):
        colour, here = COUPLING_COLOURS[coupling], (coupling, horizon)
        summary, names = (tables["trajectory_summary"].groupby(_PAIR).get_group(here), ["first", "peak", "final"])
        intervals = np.hstack([errors(summary, name) for name in names])
        bars.bar(["start", "peak", "end"], summary[names].iloc[0], yerr=intervals, color=colour, capsize=2)
        bars.set(ylabel="Mean distance (L2)", title=f"{coupling.capitalize()} noise\nhorizon {horizon}")
        peaks = wide(records.groupby(_PAIR).get_group(here), "t", "distance").idxmax(axis=1)
        histogram.hist(peaks, np.linspace(0, rows.t.max(), 41), color=colour)
        histogram.set(xlabel="Noise level t of the peak", ylabel="Image pairs")
        histogram.yaxis.get_major_locator().set_params(integer=True)
        for name, style in (("mean", "-"), ("median", "--"), ("p90", ":")):
            curves.plot(rows.t, rows[name], style, label=name.replace("p90", "90th percentile"), **_THIN_BLACK)
        curves.set(xlabel="Noise level t", ylabel="Distance (L2)", ylim=(0, None))
        histogram.invert_xaxis()
        curves.invert_xaxis()
    legend_below(figure)
    return figure


def trajectory_figures(
    tables: Tables, records: Tables, paper: Published, sides: Sides | None = None
) -> Iterator[Drawn]:
    """Draw the mean distance, its distribution over pairs, and the chains of up to three images."""
    caption = (
        "Figure 3. The mean L2 distance between the chains of a clean image and of its attacked version, at each noise "
        "level, with its 95% interval. With shared noise both chains use the same noise, and with independent noise "
        "each draws its own."
    )
    if "trajectory_control" in tables:
        caption += (
            " The dashed control is the distance between two chains of the same clean image. Where it matches the "
            "mean, the distance is due to noise and not to the attack."
        )
    yield Drawn("figure03_trajectory", caption, _mean_distance(tables, paper))
    caption = (
        "Figure 7. Left: the mean distance between the clean and the attacked chain at the start, at its peak and at "
        "the end. Middle: a histogram of the noise level at which each image pair is furthest apart. Right: the mean, "
        "median and 90th percentile of the distance over the image pairs."
    )
    yield Drawn("figure07_distribution", caption, _distribution(tables, records["trajectory"]))
    examples = records["trajectory_states"].groupby("image", sort=False) if "trajectory_states" in records else []
    for index, (image, states) in zip((2, 8, 9), examples, strict=False):
        caption = (
            f"Figure {index}. The chains of image {image} and of its attacked version at several noise levels t, and "
            "their magnified difference. Below each column is their L2 distance d, and the box marks the largest."
        )
        yield Drawn(f"figure{index:02d}_example", caption, _strips(states, sides))
