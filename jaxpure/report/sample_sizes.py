"""How many images are needed to detect a difference as large as the paper's, given a run's discordant images."""

import math

import numpy as np
import pandas as pd

from jaxpure.intervals import Interval, mcnemar_images, wilson
from jaxpure.report.published import Published, damping_spread, horizon_step
from jaxpure.runs.records import Tables

_KEYS = {"horizon": ["coupling", "previous", "horizon"], "damping": ["coupling", "horizon", "alpha", "steps"]}


def _paper_difference(experiment: str, row: pd.Series, paper: Published) -> tuple[float, bool]:
    """The paper's difference of shares, and whether the paper measured it under this comparison's settings."""
    if experiment == "horizon":
        step = horizon_step(row.measure, row.previous, row.horizon)
        return step, row.previous in paper.horizon and row.horizon in paper.horizon
    return damping_spread(row.measure), (row.horizon, row.alpha, row.steps) in paper.damping


def _needed(size: float, share: Interval, counted: float) -> Interval:
    """The number of images to run, given that the measure counts only the share `counted` of them.

    Two shares differ by no more than their discordant share, so a discordant share below `size` gives NaN.
    """

    def at(discordant: float) -> float:
        return math.ceil(mcnemar_images(size, discordant) / counted) if discordant >= size else math.nan

    return Interval(at(share.value), at(max(share.low, size)) if share.high >= size else math.nan, at(share.high))


def _table(experiment: str, paired: pd.DataFrame, paper: Published) -> pd.DataFrame:
    keys, rows = _KEYS[experiment], []
    all_images = paired.groupby(keys).images.transform("max")  # Damage counts fewer than the other measures.
    for (_, row), images in zip(paired.iterrows(), all_images, strict=True):
        size, like_paper = _paper_difference(experiment, row, paper)
        needed = _needed(size, wilson(np.arange(row.images) < row.discordant), row.images / images)
        rows.append({"paper_difference": size, "like_paper": like_paper} | needed.columns("needed"))
    return paired[[*keys, "measure", "images", "discordant"]].join(pd.DataFrame(rows, paired.index))


def sample_sizes(tables: Tables, paper: Published) -> dict[str, pd.DataFrame]:
    """The tables EXPERIMENT_images_needed, with a row for each of EXPERIMENT_paired."""
    return {
        f"{name}_images_needed": _table(name, tables[f"{name}_paired"], paper)
        for name in _KEYS
        if f"{name}_paired" in tables
    }


def hardest_comparison(needs: pd.DataFrame) -> pd.Series:
    """The row with the smallest difference to detect. Ties go to the largest discordant share."""
    ranked = needs.assign(share=needs.discordant / needs.images)
    return ranked.sort_values(["paper_difference", "share"], ascending=[True, False]).iloc[0]
