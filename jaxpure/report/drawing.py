"""What all figures share: the text width of a paper, 8-point type and colour-blind-safe colours."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxpure.protocols import Sides
from jaxpure.storage import files

WIDTH = 5.5
# Okabe and Ito's palette; markers repeat the distinction for print in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9")
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = COLOURS
MARKERS = "os^Dv<"
COUPLING_COLOURS = {"independent": VERMILION, "shared": BLUE}
LEVEL_LABEL = "Noise level t (start to output)"

_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "figure.labelsize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "image.cmap": "cividis",
    "image.interpolation": "nearest",
    "pdf.fonttype": 42,
}


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure atomically, in the format that the path's suffix names."""
    with files.atomic(path) as partial:
        figure.savefig(partial, dpi=240)


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A figure, its file's stem and its caption."""

    name: str
    caption: str
    figure: Figure

    def save(self, folder: Path) -> bytes:
        """Write PNG and PDF, and return the PNG."""
        for suffix in ("pdf", "png"):
            save_figure(self.figure, folder / f"{self.name}.{suffix}")
            self.figure.set_layout_engine("none")  # Laying out once is enough for both files.
        return (folder / f"{self.name}.png").read_bytes()


def styled() -> contextlib.AbstractContextManager[None]:
    """A context that applies the report's style. Figures must be both made and saved inside it."""
    return matplotlib.rc_context(_STYLE)


def grid(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, Any]:
    """A full-width figure and its 2-D array of axes, each row `height` inches tall."""
    figure = Figure((WIDTH, rows * height + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def marks() -> Iterator[dict[str, str]]:
    """A colour and a marker for each line in turn."""
    return itertools.cycle({"color": colour, "marker": marker} for colour, marker in zip(COLOURS, MARKERS, strict=True))


def curve(axis: Any, rows: pd.DataFrame, x: str, y: str, **options: Any) -> None:
    """Draw a line with its 95% interval as a band."""
    (line,) = axis.plot(rows[x], rows[y], **options)
    axis.fill_between(rows[x], rows[f"{y}_low"], rows[f"{y}_high"], color=line.get_color(), alpha=0.2, linewidth=0)


def errors(rows: pd.DataFrame, name: str) -> np.ndarray:
    """A column's interval as matplotlib's error bars."""
    return np.nan_to_num([rows[name] - rows[f"{name}_low"], rows[f"{name}_high"] - rows[name]]).clip(0)


def share_axis(axis: Any, label: str) -> None:
    """Make the y-axis show shares from 0% to 100%."""
    axis.set(ylim=(-0.03, 1.03), ylabel=label)
    axis.yaxis.set_major_formatter(PercentFormatter(1))


def share_label(share: float, position: int) -> str:
    """Format an axis label as a percentage, and leave it blank in the margins outside [0, 1]."""
    return f"{100 * share:.3g}%" if 0 <= round(share, 6) <= 1 else ""


def legend_below(figure: Figure, columns: int = 4) -> None:
    """Add one legend below all panels, with each label once."""
    entries = {
        label: handle for axis in figure.axes for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)


def heat_map(axis: Any, table: pd.DataFrame, text: Any, **options: Any) -> None:
    """Draw a pivot table as coloured cells with their values written in."""
    image = axis.imshow(table.to_numpy(float), aspect="auto", **options)
    axis.set_xticks(range(table.shape[1]), [str(label) for label in table.columns])
    axis.set_yticks(range(table.shape[0]), [str(label) for label in table.index])
    for (row, column), value in np.ndenumerate(table.to_numpy(float)):
        if math.isfinite(value):
            colour = "white" if image.norm(value) < 0.55 else "black"
            axis.text(column, row, text(value), ha="center", va="center", color=colour, fontsize=7)


def picture(flat: np.ndarray, sides: Sides | None = None) -> np.ndarray:
    """Restore a flattened image, which is square unless its `sides` are given.

    A square image is grey if its length is a square, which three times a square never is.
    """
    if sides:
        return np.asarray(flat).reshape(*sides, -1)
    channels = 1 if math.isqrt(len(flat)) ** 2 == len(flat) else 3
    return np.asarray(flat).reshape(math.isqrt(len(flat) // channels), -1, channels)


def show(axis: Any, image: np.ndarray) -> None:
    """Draw an image in [0, 1] without ticks or frame, and make its axis visible."""
    axis.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
    axis.set(xticks=[], yticks=[], visible=True)
    axis.spines[:].set_visible(False)


class PictureSheet:
    """A full-width figure of captioned images, in rows with headings. It measures in inches from the top left.

    All images share one axis and have fixed places, since an axis for each takes a second to make and to lay out.
    """

    _HEADINGS, _GAP, _CAPTION = 1.05, 0.07, 0.17

    def __init__(self, rows: int, columns: int) -> None:
        self._side = (WIDTH - self._HEADINGS) / columns - self._GAP
        height = rows * (self._side + self._CAPTION) + self._GAP
        self.figure = Figure((WIDTH, height))
        self._axis = self.figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        self._axis.set_axis_off()

    def _middle(self, row: int) -> float:
        return self._GAP + row * (self._side + self._CAPTION) + self._side / 2

    def name_row(self, row: int, heading: str) -> None:
        """Write a heading to the left of a row."""
        self._axis.text(self._HEADINGS - self._GAP, self._middle(row), heading, ha="right", va="center", fontsize=7)

    def add(self, row: int, column: int, image: np.ndarray, caption: str, **style: Any) -> None:
        """Draw an image in [0, 1], with a caption in that `style` below it."""
        x, y = self._HEADINGS + column * (self._side + self._GAP) + self._side / 2, self._middle(row)
        down, across = (self._side / 2 * side / max(image.shape[:2]) for side in image.shape[:2])
        extent = (x - across, x + across, y + down, y - down)
        self._axis.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, extent=extent, aspect="auto")
        self._axis.text(x, y + down + 0.025, caption, ha="center", va="top", fontsize=7, parse_math=False, **style)
