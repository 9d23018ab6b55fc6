"""Draw the manual's figures of the amplification study from the tables in experiments/results."""

from pathlib import Path

import pandas as pd

from jaxpure.report.accuracy_figures import horizon_figures
from jaxpure.report.drawing import save_figure, styled
from jaxpure.report.published import Published
from jaxpure.report.sensitivity_figures import sensitivity_figures
from jaxpure.report.trajectory_figures import trajectory_figures

ROOT = Path(__file__).parent.parent


def main() -> None:
    folders = (ROOT / "experiments/results" / name for name in ("trajectory", "horizon", "sensitivity"))
    tables = {path.stem: pd.read_csv(path) for folder in folders for path in folder.glob("*.csv")}
    paper = Published.of(["trajectory", "horizon"])
    with styled():
        figures = dict(zip(("gains", "frequencies"), sensitivity_figures(tables, {}), strict=True))
        figures["trajectory"] = next(trajectory_figures(tables, {}, paper))  # The later ones need per-image records.
        figures["horizon"] = next(horizon_figures(tables, paper))
        for name, drawn in figures.items():
            save_figure(drawn.figure, ROOT / "docs/figures" / f"{name}.png")


if __name__ == "__main__":
    main()
