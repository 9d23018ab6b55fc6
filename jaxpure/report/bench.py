"""A benchmark's table and plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure.report.drawing import BLUE, ORANGE, Drawn, grid, styled
from jaxpure.report.text import Display, number, percent, write_csv
from jaxpure.storage import files


def bench_display(table: pd.DataFrame) -> Display:
    """The table for reading."""
    if "purifier" in table:
        columns = {"images_per_s": "images/s", "evals_per_s": "network calls/s", "compile_s": "compile s"}
        cells = [
            [row.task, row.implementation, row.precision, str(row.batch), *(number(row[name]) for name in columns)]
            for _, row in table.iterrows()
        ]
        return Display(
            "bench", table.purifier[0], ["task", "implementation", "precision", "batch", *columns.values()], cells
        )
    header = [
        "task",
        "implementation",
        "precision",
        "batch",
        "evals/s",
        "jaxpure is",
        "compile s",
        "cached s",
        "peak GiB",
        "of matrix",
        "of copy",
    ]
    rows = [
        [
            *(row.task, row.implementation, row.precision, str(row.batch), number(row.evals_per_s)),
            "" if row.implementation == "jaxpure" else f"{row.jaxpure_speedup:.2f}×",
            *(number(value) for value in (row.compile_s, row.cached_compile_s, row.peak_bytes / 2**30)),
            *(percent(row.matrix_share), percent(row.copy_share)),
        ]
        for row in table.itertuples()
    ]
    return Display("bench", f"{table.model.iloc[0]}, each implementation at its best batch", header, rows)


def write_bench(folder: Path, table: pd.DataFrame, facts: Mapping[str, Any]) -> None:
    """Write `bench.csv`, `bench.json` and the plot."""
    write_csv(folder / "bench.csv", table)
    every_batch = [{key: value for key, value in row.items() if pd.notna(value)} for row in facts["every_batch"]]
    files.write_json(folder / "bench.json", {"format": 1, **facts, "every_batch": every_batch})
    rate, what = ("images_per_s", "Images") if "purifier" in table else ("evals_per_s", "Network evaluations")
    with styled():
        figure, axes = grid(table.task.nunique(), 1, 0.45 + 0.2 * table.implementation.nunique())
        for axis, (task, rows) in zip(axes.flat, table.groupby("task", sort=False), strict=True):
            colours = [BLUE if name.startswith("jaxpure") else ORANGE for name in rows.implementation]
            bars = axis.barh(rows.implementation, rows[rate], color=colours)
            axis.bar_label(
                bars,
                [f"{number(r[rate])} ({r.precision}, batch {r.batch})" for _, r in rows.iterrows()],
                padding=3,
                fontsize=7,
            )
            axis.set(title=task, xlim=(0, 1.45 * rows[rate].max()))
            axis.invert_yaxis()
        figure.supxlabel(f"{what} per second ({facts['device']['kind']})")
        Drawn("bench", "", figure).save(folder)
