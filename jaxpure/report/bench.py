"""A benchmark's table and plot."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxpure.report.drawing import BLUE, ORANGE, Drawn, grid, styled
from jaxpure.report.text import Display, number, percent, write_csv
from jaxpure.storage import files


def bench_display(table: pd.DataFrame) -> Display:
    """Format a benchmark's results as a table."""
    columns = {name: table[name] for name in ("task", "implementation", "precision", "batch")}
    if "purifier" in table:
        headings = {"images_per_s": "images/s", "evals_per_s": "network calls/s", "compile_s": "compile (s)"}
        columns |= {heading: map(number, table[name]) for name, heading in headings.items()}
        return Display.of_columns("bench", table.purifier[0], columns)
    # A table without this column has its shares in the arithmetic of a direct convolution, which can pass 100%.
    is_counted = "matrix_flops_per_evaluation" in table
    columns |= {
        "evals/s": map(number, table.evals_per_s),
        "jaxpure speed-up": [
            "" if r.implementation == "jaxpure" else f"{r.jaxpure_speedup:.2f}×" for r in table.itertuples()
        ],
        "compile (s)": map(number, table.compile_s),
        "cached compile (s)": map(number, table.cached_compile_s),
        "peak GiB": map(number, table.peak_bytes / 2**30),
        **({"GFLOP": map(number, table.matrix_flops_per_evaluation / 1e9)} if is_counted else {}),
        "of matrix ceiling" + ("" if is_counted else ", as if direct"): map(percent, table.matrix_share),
        "of copy ceiling": map(percent, table.copy_share),
    }
    return Display.of_columns("bench", f"{table.model.iloc[0]}, each implementation at its fastest batch size", columns)


def ceilings_note(facts: Mapping[str, Any]) -> str:
    """A note on the device's measured ceilings, of which the table's last two columns are shares."""
    ceilings = (
        f"Ceilings (the highest rates) measured on {facts['device']['kind']}: "
        f"{facts['matrix_flops_per_s'] / 1e9:,.0f} GFLOP/s for matrix products in {facts['matrix_precision']}, and "
        f"{facts['copy_bytes_per_s'] / 1e9:,.0f} GB/s for copying memory."
    )
    if math.isnan(direct := facts["flops_per_evaluation"]):
        return (
            f"{ceilings} The model's operations were not counted, because XLA cannot count those that run in PyTorch."
        )
    return (
        f"{ceilings} A forward pass costs {direct / 1e9:.3g} GFLOP with direct convolutions. The share of the matrix "
        "ceiling is based on the GFLOP that each implementation actually computes for one network evaluation."
    )


def write_bench(folder: Path, table: pd.DataFrame, facts: Mapping[str, Any]) -> None:
    """Write `bench.csv`, `bench.json` and the plot."""
    write_csv(folder / "bench.csv", table)
    every_batch = [{key: value for key, value in row.items() if pd.notna(value)} for row in facts["every_batch"]]
    files.write_json(folder / "bench.json", {"format": 2, **facts, "every_batch": every_batch})
    rate, what = ("images_per_s", "Images") if "purifier" in table else ("evals_per_s", "Network evaluations")
    with styled():
        figure, axes = grid(table.task.nunique(), 1, 0.45 + 0.2 * table.implementation.nunique())
        for axis, (task, rows) in zip(axes.flat, table.groupby("task", sort=False), strict=True):
            colours = [BLUE if name.startswith("jaxpure") else ORANGE for name in rows.implementation]
            labels = [f"{number(row[rate])} ({row.precision}, batch {row.batch})" for _, row in rows.iterrows()]
            bars = axis.barh(rows.implementation, rows[rate], color=colours)
            axis.bar_label(bars, labels, padding=3, fontsize=7)
            axis.set(title=task, xlim=(0, 1.45 * rows[rate].max()))
            axis.invert_yaxis()
        figure.supxlabel(f"{what} per second ({facts['device']['kind']})")
        Drawn("bench", "", figure).save(folder)
