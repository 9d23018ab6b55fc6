"""Prints the manual's table of the attack race, and draws its figure, from the rows of `benchmarks.attack_race`."""

import argparse
from pathlib import Path

import pandas as pd

from jaxpure.intervals import mean_share, share_difference
from jaxpure.report.drawing import errors, grid, legend_below, marks, save_figure, share_axis, styled


def summary(images: pd.DataFrame) -> pd.DataFrame:
    """A row for each attack, with its paired difference from the `auto` attack that is nearest to it in calls."""
    accuracies = images.pivot(index="image", columns="attack", values="accuracy")
    calls = images.groupby("attack").calls.mean().sort_values()
    of_auto = calls[calls.index.str.startswith("auto")]
    rows = []
    for attack, own_calls in calls.items():
        auto = (of_auto - own_calls).abs().idxmin()
        difference = share_difference((accuracies[attack] - accuracies[auto]).to_numpy())
        rows.append(
            {"name": attack.split(":")[0], "attack": attack, "calls": own_calls}
            | mean_share(accuracies[attack].to_numpy()).columns("robust")
            | difference.columns("above_auto")
        )
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame, path: Path) -> None:
    with styled():
        figure, ((axis,),) = grid(1, 1, 2.9)
        for (name, rows), style in zip(table.groupby("name"), marks(), strict=False):
            axis.errorbar(rows.calls, rows.robust, errors(rows, "robust"), label=name, elinewidth=0.6, **style)
        axis.set(xlabel="Calls of the score network per image", xlim=(0, None))
        share_axis(axis, "Robust accuracy")
        legend_below(figure)
        save_figure(figure, path)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("images", type=Path, nargs="?", default=Path("experiments/results/race/images.csv"))
    arguments.add_argument("--out", type=Path, default=Path("docs/figures/attack-race.png"))
    options = arguments.parse_args()
    table = summary(pd.read_csv(options.images))
    print(table.drop(columns="name").round(3).to_string(index=False))
    draw(table, options.out)


if __name__ == "__main__":
    main()
