"""A stage's tables in their final form: CSV files, LaTeX, and one Markdown page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.results import PAGE
from jaxpure.report.latex import latex
from jaxpure.report.text import Display, write_csv
from jaxpure.storage import files


def markdown(display: Display) -> str:
    """The table under its title, with its notes and warnings beneath."""
    header, *rows = (
        "| " + " | ".join(cell.replace("|", r"\|").replace("\n", " ") for cell in row) + " |"
        for row in (display.full_header, *display.rows)
    )
    table = "\n".join([header, "|" + "---|" * len(display.header), *rows])
    return "\n\n".join([f"### {display.title}", table, *display.footnotes])


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame], displays: Sequence[Display]) -> None:
    """Write or replace each file, whole or not at all."""
    for name, table in tables.items():
        write_csv(folder / f"{name}.csv", table)
    for display in displays:
        files.write_text(folder / f"{display.name}.tex", latex(display))
    files.write_text(folder / PAGE, "\n\n".join(map(markdown, displays)) + "\n")
