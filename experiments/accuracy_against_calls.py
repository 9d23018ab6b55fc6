"""Draws the manual's figure of robust accuracy against network calls, from the tables of evaluations."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.ticker import PercentFormatter

from jaxpure.report.drawing import errors, grid, legend_below, marks, styled

ON_THE_REAL_CHAIN = ("exact", "strided", "bpda", "adjoint")
"""The modes whose in-loop accuracy is that of the defence."""


def read(folders: list[Path], name: str) -> pd.DataFrame:
    """One table of all the folders, for the plain chain."""
    table = pd.concat(pd.read_csv(folder / f"{name}.csv") for folder in folders)
    return table.query("purifier == 'diffusion' and attack != 'worst-case'")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folders", nargs="+", type=Path)
    arguments.add_argument("--out", type=Path, default=Path("docs/figures/accuracy-against-calls.png"))
    options = arguments.parse_args()
    scored = read(options.folders, "evaluate").query("scoring == 'mean'")
    ends, curves = scored.merge(read(options.folders, "evaluate_cost")), read(options.folders, "evaluate_curve")
    with styled():
        figure, ((axis,),) = grid(1, 1, 2.9)
        styles = marks()
        for (attack, gradient), end in ends.groupby(["attack", "gradient"], sort=False):
            style = next(styles) if attack == "pgd" else {"color": "black", "marker": "*", "markersize": 9}
            label = f"pgd, {gradient}" if attack == "pgd" else attack
            bars = {"yerr": errors(end, "robust"), "linestyle": "none", "elinewidth": 0.6, "markersize": 5}
            axis.errorbar(end.attack_calls, end.robust, label=label, **bars | style)
            if attack == "pgd" and gradient in ON_THE_REAL_CHAIN:
                curve = curves[(curves.attack == attack) & (curves.gradient == gradient)]
                calls = curve.iteration * end.attack_calls.item() / end.iterations.item()
                axis.plot(calls, curve.in_loop_accuracy, color=style["color"], linewidth=0.9)
        axis.set(xlabel="Calls of the score network per image", ylabel="Accuracy under attack", ylim=(0, 1))
        axis.yaxis.set_major_formatter(PercentFormatter(1))
        legend_below(figure)
        figure.savefig(options.out, dpi=240)


if __name__ == "__main__":
    main()
