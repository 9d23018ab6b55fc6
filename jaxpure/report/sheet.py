"""What `jaxpure purify` writes: the purified images, a before-and-after sheet, and the stages of the dual path."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxpure.activity import doing
from jaxpure.pictures.files import ROUNDS, SHEET, save_pictures
from jaxpure.pictures.purify import PurifiedPictures
from jaxpure.purifiers.dual_path import Round
from jaxpure.report.drawing import grid, save_figure, show, styled
from jaxpure.report.text import write_csv

_COLUMNS, _MOST = 6, 24
_STAGES = ("input x", "target y", "CT(x, y)", "a = P(x)", "b = P(CT(x, y))", "CT(b, a)")


def write_sheet(
    path: Path, names: Sequence[str], before: np.ndarray, after: np.ndarray, classes: np.ndarray | None
) -> None:
    """Draw the first 24 images, each above its result. `classes` holds the predictions before and after, as text."""
    count = min(len(names), _MOST)
    with styled(), warnings.catch_warnings(action="ignore"):  # A name may use letters that the font lacks.
        figure, axes = grid(2 * math.ceil(count / _COLUMNS), _COLUMNS, 1.05, subplot_kw={"visible": False})
        for index, name in enumerate(names[:count]):
            row, column = divmod(index, _COLUMNS)
            for side, (label, images) in enumerate((("before", before), ("after", after))):
                axis = axes[2 * row + side, column]
                show(axis, images[index] / 255)
                axis.set_ylabel("" if column else label)
                if classes is not None:
                    axis.set_xlabel(classes[side, index][:18], fontsize=7, labelpad=2, parse_math=False)
            axes[2 * row, column].set_title(name if len(name) <= 16 else f"…{name[-15:]}", fontsize=6, parse_math=False)
        save_figure(figure, path)


def write_rounds(path: Path, image: np.ndarray, rounds: Round) -> None:
    """Draw the stages of the dual path on one image, with a row for each round."""
    inputs = [image, *rounds.merged[:-1, 0]]
    with styled():
        figure, axes = grid(len(inputs), len(_STAGES), 0.9)
        for index, row in enumerate(axes):
            pictures = [inputs[index], *(stage[index, 0] for stage in rounds)]
            for axis, title, picture in zip(row, _STAGES, pictures, strict=True):
                show(axis, np.asarray(picture))
                axis.set_title("" if index else title, fontsize=7)
            row[0].set_ylabel(f"round {index + 1}")
        save_figure(figure, path)


@doing("Writing the purified images")
def write_purified(out: Path, result: PurifiedPictures) -> pd.DataFrame | None:
    """Write the purified images, their sheet and the predictions. Returns the table of predictions, if any."""
    pictures, classes = result.pictures, result.classes
    named = None if classes is None else np.array([[result.class_text(label) for label in side] for side in classes])
    write_sheet(out / SHEET, [path.name for path in pictures.paths], pictures.pixels, result.purified, named)
    save_pictures(pictures, result.purified)
    for earlier in ("predictions.csv", ROUNDS):
        (out / earlier).unlink(missing_ok=True)
    if result.rounds:
        write_rounds(out / ROUNDS, pictures.pixels[0] / np.float32(255), result.rounds)
    if classes is None or named is None:
        return None
    table = pd.DataFrame({"file": [str(path) for path in pictures.paths], "before": classes[0], "after": classes[1]})
    if result.class_names:
        table = table.assign(before_name=named[0], after_name=named[1])
    write_csv(out / "predictions.csv", table)
    return table
