"""A certification's table, findings and figure."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.certificates.radius import ABSTAINS, radius
from jaxpure.report.drawing import Drawn, grid, legend_below, marks, share_axis
from jaxpure.report.text import COLUMN_WIDTH, Display, count_of, counted_range, estimate, number, percent
from jaxpure.runs.records import Tables

_MOST_RADII = 8


def _shown_radii(table: pd.DataFrame) -> list[float]:
    """Choose evenly spaced radii, up to the largest at which any image is certified."""
    radii = sorted(set(table.radius[table.radius <= table.radius[table.accuracy > 0].max()])) or [0.0]
    every = 2 ** int(np.ceil(np.log2(max(len(radii) / _MOST_RADII, 1))))
    return radii[::every]


def table(accuracies: pd.DataFrame, samples: int, alpha: float) -> Display:
    """Tabulate the certified accuracy, with a row per σ and a column per radius."""
    radii = _shown_radii(accuracies)
    cells = 100 * accuracies.pivot(index="sigma", columns="radius", values="accuracy")[radii]
    rows = [[f"{sigma:g}", *map("{:.1f}".format, row)] for sigma, row in cells.iterrows()]
    rows += [["best", *map("{:.1f}".format, cells.max())]] if len(rows) > 1 else []
    images = counted_range(accuracies.images)
    notes = [
        f"Accuracy in per cent on {images}. Each column is a radius, and σ is the standard deviation of the smoothing "
        f"noise. Each certificate uses {count_of(samples, 'noise sample')}, and is wrong with a probability of at most "
        f"α = {alpha:g}. An image on which the smoothed classifier abstains counts as misclassified."
    ]
    notes += (
        ["The last row takes the best σ at each radius, which is chosen on these same images."] if len(rows) > 1 else []
    )
    header = ["σ", *map("{:g}".format, radii)]
    return Display("certify", "Certified accuracy at each L2 radius", header, rows, notes, latex_width=COLUMN_WIDTH)


def setting_remarks(settings: Mapping[str, Any], inputs: object) -> dict[str, str]:
    """A remark on the `skip` of a run whose images are not spread over its data."""
    if settings["skip"] > 1:
        return {}
    return {"skip": "published evaluations use every 20th image of CIFAR-10, and every 100th of ImageNet"}


def findings(tables: Tables, samples: int, alpha: float) -> list[str]:
    """State the accuracy at radius 0 and at the middle radius, the abstentions, and the largest possible radius."""
    accuracies, images = tables["certify"], tables["certify_images"]
    radii, found = _shown_radii(accuracies), []
    for least in dict.fromkeys((radii[0], radii[len(radii) // 2])):
        row = accuracies.loc[accuracies[accuracies.radius == least].accuracy.idxmax()]
        share = estimate(row, "accuracy", percent)
        found.append(
            f"At L2 radius {least:g}, the highest certified accuracy is {share} on {count_of(row.images)}, with "
            f"smoothing noise σ = {row.sigma:g}."
        )
    abstaining = (images.prediction == ABSTAINS).groupby(images.sigma).mean()
    sigma, limit = abstaining.index[-1], float(radius(abstaining.index[-1], samples, samples, alpha))
    return [
        *found,
        f"At σ = {sigma:g}, the smoothed classifier abstains on {percent(abstaining.iloc[-1])} of the images, because "
        "no class has a significant majority of the votes.",
        f"At σ = {sigma:g}, the largest radius that {samples:,} noise samples can certify is {number(limit)}.",
    ]


def figures(tables: Tables) -> Iterator[Drawn]:
    """Draw accuracy against radius as a step per image, with the table's intervals as a band."""
    figure, axes = grid(1, 1, 2.4)
    axis = axes[0, 0]
    for (sigma, own), style in zip(tables["certify_images"].groupby("sigma"), marks(), strict=False):
        radii = np.sort(own.radius[own.prediction == own.label])
        shares = np.arange(len(radii), -1, -1) / len(own)
        axis.step([0, *radii], shares, where="post", label=f"σ = {sigma:g}", markevery=0.2, **style)
        rows = tables["certify"][(tables["certify"].sigma == sigma) & (tables["certify"].accuracy > 0)]
        axis.fill_between(rows.radius, rows.accuracy_low, rows.accuracy_high, color=style["color"], alpha=0.15, lw=0)
    axis.set(xlim=0, xlabel="L2 radius")
    share_axis(axis, "Certified accuracy")
    legend_below(figure)
    caption = (
        "Certified accuracy: the share of images that are correctly classified and certified to at least the given L2 "
        "radius, with 95% intervals. Each line is one standard deviation σ of the smoothing noise."
    )
    yield Drawn("certified_accuracy", caption, figure)
