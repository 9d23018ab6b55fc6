"""From per-image records to the tables of a run. Each mean and proportion has its confidence interval."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.intervals import (
    SIGNIFICANCE,
    Interval,
    paired_p,
    peak,
    peak_level,
    positive_mean,
    ratio_of_means,
    root_mean_square,
    student,
    wilson,
)
from jaxpure.runs.records import Tables
from jaxpure.study.comparisons import against_undamped, between_horizons
from jaxpure.study.measurements import tangents_match
from jaxpure.study.worst_gains import worst_paired

Row = dict[str, Any]

EARLY, LATE = 0.3, 0.7
OUTCOMES = ("clean", "attacked", "damage", "both")
MARGINS = ("clean_margin", "attacked_margin")
_ALL_MARGINS = ["input_clean_margin", "input_attacked_margin", *MARGINS]
_PAIR = ["coupling", "horizon"]
_INJECTION = [*_PAIR, "epsilon"]


def _per_group(records: pd.DataFrame, keys: list[str], rows: Callable[[pd.DataFrame], list[Row]]) -> pd.DataFrame:
    """Summarise each group; a row whose values are arrays expands to several rows."""
    pieces = []
    for values, group in records.groupby(keys):
        for row in rows(group):
            row = dict(zip(keys, values, strict=True)) | row
            pieces.append(pd.DataFrame(row, index=None if any(map(np.ndim, row.values())) else [0]))
    return pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame()


def wide(records: pd.DataFrame, across: str, value: str) -> pd.DataFrame:
    """Pivot records to a row per image and a column per `across`. Levels t run from the horizon down."""
    table = records.pivot(index="image", columns=across, values=value).astype(np.float64)
    return table.sort_index(axis=1, ascending=across != "t")


def _trajectory(group: pd.DataFrame) -> list[Row]:
    d = wide(group, "t", "distance")
    mean = positive_mean(d.to_numpy())
    curves = {"t": d.columns, "mean": mean.value, "median": d.median().to_numpy(), "p90": d.quantile(0.9).to_numpy()}
    return [curves | mean.columns("mean") | {"images": len(d)}]


def _landmarks(d: pd.DataFrame) -> dict[str, Interval]:
    return {
        "first": positive_mean(d.to_numpy()[:, 0]),
        "peak": peak(d.to_numpy()),
        "peak_t": peak_level(d.to_numpy(), d.columns.to_numpy()),
        "final": positive_mean(d.to_numpy()[:, -1]),
    }


def _columns(intervals: Mapping[str, Interval]) -> Row:
    return {key: value for name, interval in intervals.items() for key, value in interval.columns(name).items()}


def _trajectory_summary(group: pd.DataFrame) -> list[Row]:
    d = wide(group, "t", "distance")
    return [_columns(_landmarks(d)) | {"images": len(d)}]


def _difference(result: np.ndarray, control: np.ndarray) -> Row:
    """A result differs from its control if the sign-flip test of their per-image differences is significant."""
    differences = result - control
    p = paired_p(differences)
    return {"distinct": p < SIGNIFICANCE, "images": len(result)} | student(differences).columns("difference") | {"p": p}


def _trajectory_null(group: pd.DataFrame) -> list[Row]:
    sides = [wide(group, "t", name) for name in ("distance", "distance_control")]
    per_image = {"peak": [d[d.mean().idxmax()].to_numpy() for d in sides], "final": [d[0].to_numpy() for d in sides]}
    result, control = map(_landmarks, sides)
    return [
        {"measure": name} | _columns({"result": result[name], "control": control[name]}) | _difference(*pair)
        for name, pair in per_image.items()
    ]


def _injection_null(group: pd.DataFrame) -> list[Row]:
    result, control = (wide(group, "q", name).to_numpy().mean(1) for name in ("gap", "gap_control"))
    means = {"result": positive_mean(result), "control": positive_mean(control)}
    return [_columns(means) | _difference(result, control)]


def _mean(name: str, across: str) -> Callable[[pd.DataFrame], list[Row]]:
    def rows(group: pd.DataFrame) -> list[Row]:
        table = wide(group, across, name)
        return [{across: table.columns} | positive_mean(table.to_numpy()).columns(name) | {"images": len(table)}]

    return rows


def _injection_summary(group: pd.DataFrame) -> list[Row]:
    ratios = wide(group, "q", "ratio")
    early = ratios.loc[:, ratios.columns <= EARLY].mean(axis=1).to_numpy()
    late = ratios.loc[:, ratios.columns >= LATE].mean(axis=1).to_numpy()
    intervals = {"early": positive_mean(early), "late": positive_mean(late), "rho": ratio_of_means(early, late)}
    return [_columns(intervals) | {"images": len(ratios), "p": paired_p(early - late)}]


def _injection_check(group: pd.DataFrame) -> list[Row]:
    """How far finite differences lie above the tangent: at small ε, that excess is the rounding floor."""
    both = np.stack([wide(group, "q", name) for name in ("ratio", "ratio_tangent")], 1)
    excess = Interval(*np.subtract(ratio_of_means(*both.mean(-1).T), 1))
    return [excess.columns("excess") | {"largest": np.abs(both[:, 0] / both[:, 1] - 1).max(), "images": len(both)}]


def outcomes(group: pd.DataFrame) -> dict[str, pd.Series]:
    """Per image, whether each outcome occurred. Damage counts only images classified correctly before purification."""
    group = group.set_index("image").sort_index()
    correct = {name: group[name] == group.label for name in ("input_clean", "input_attacked", "clean", "attacked")}
    return correct | {
        "damage": ~correct["clean"][correct["input_clean"]],
        "both": correct["clean"] & correct["attacked"],
    }


def _accuracies(group: pd.DataFrame) -> list[Row]:
    events = outcomes(group)
    shares = {name: wilson(event.to_numpy()) for name, event in events.items()}
    return [_columns(shares) | {"images": len(group), "damage_images": len(events["damage"])}]


def _margins(group: pd.DataFrame) -> dict[str, pd.Series]:
    return {name: group.set_index("image")[name].sort_index().astype(np.float64) for name in _ALL_MARGINS}


def _mean_margins(group: pd.DataFrame) -> list[Row]:
    means = {name: student(margins.to_numpy()) for name, margins in _margins(group).items()}
    return [_columns(means) | {"images": len(group)}]


def _predictions(
    name: str, records: pd.DataFrame, keys: list[str], family: list[str], compare: Callable[..., list[Row]]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """The tables of horizon or damping. `keys` identify a setting, and the settings of one `family` are compared."""
    yield name, _per_group(records, keys, _accuracies)
    yield f"{name}_paired", _per_group(records, family, lambda group: compare(group, outcomes, OUTCOMES))
    # The margin tables cover the images that have margins.
    measured = records[records.reindex(columns=_ALL_MARGINS).notna().all(axis=1)]
    yield f"{name}_margins", _per_group(measured, keys, _mean_margins)
    yield f"{name}_margins_paired", _per_group(measured, family, lambda group: compare(group, _margins, MARGINS))


def _p_against_one(gains: np.ndarray) -> list[float]:
    """For each level, the sign-flip p-value of the images' gains minus 1."""
    return [paired_p(level - 1) for level in gains.T]


def _sensitivity(group: pd.DataFrame) -> list[Row]:
    rms = wide(group, "t", "rms_gain")
    intervals = {"rms_gain": root_mean_square(rms.to_numpy())}
    for name in ("adversarial_gain", "adversarial_growth", "margin_gradient"):
        defined = wide(group, "t", name).dropna()
        intervals[name] = positive_mean(defined.to_numpy()) if len(defined) else Interval(np.nan, np.nan, np.nan)
    adversarial = wide(group, "t", "adversarial_gain").dropna().to_numpy()
    tests = {
        "rms_gain_p": _p_against_one(np.square(rms.to_numpy())),
        "adversarial_gain_p": _p_against_one(adversarial) if len(adversarial) else np.nan,
    }
    return [{"t": rms.columns} | _columns(intervals) | {"images": len(rms)} | tests]


def _worst(group: pd.DataFrame) -> list[Row]:
    gain = group.sort_values("image").worst_gain
    facts = {
        "worst_median": gain.median(),
        "worst_above_one": (gain > 1).mean(),
        "worst_residual": group.residual.max(),
    }
    return [positive_mean(gain.to_numpy()).columns("worst_gain") | facts]


def _bands(group: pd.DataFrame) -> list[Row]:
    gain = wide(group, "t", "gain")
    return [{"t": gain.columns} | root_mean_square(gain.to_numpy()).columns("gain")]


def _tables(records: Tables, like_precisions: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    def joined(name: str, on: list[str]) -> pd.DataFrame:
        return records[name].merge(records[f"{name}_control"], on=["image", *_PAIR, *on], suffixes=("", "_control"))

    if "trajectory" in records:
        yield "trajectory", _per_group(records["trajectory"], _PAIR, _trajectory)
        yield "trajectory_summary", _per_group(records["trajectory"], _PAIR, _trajectory_summary)
        if "trajectory_control" in records:
            yield "trajectory_control", _per_group(records["trajectory_control"], _PAIR, _trajectory)
            yield "trajectory_null_test", _per_group(joined("trajectory", ["t"]), _PAIR, _trajectory_null)
    if "injection" in records:
        injection = records["injection"]
        yield "injection", _per_group(injection, _INJECTION, _mean("ratio", "q"))
        yield "injection_summary", _per_group(injection, _INJECTION, _injection_summary)
        tangent = injection[injection.epsilon == 0] if like_precisions else injection[:0]
        tangent, finite = records.get("injection_tangent_check", tangent), injection[injection.epsilon > 0]
        checked = finite.merge(tangent, on=["image", *_PAIR, "q"], suffixes=("", "_tangent"))
        yield "injection_check", _per_group(checked, _INJECTION, _injection_check)
        if "injection_control" in records:
            yield "injection_control", _per_group(records["injection_control"], _PAIR, _mean("gap", "q"))
            controlled = joined("injection", ["q"]).query("epsilon > 0")
            yield "injection_null_test", _per_group(controlled, _INJECTION, _injection_null)
    if "horizon" in records:
        yield from _predictions("horizon", records["horizon"], _PAIR, ["coupling"], between_horizons)
    if "damping" in records:
        yield from _predictions("damping", records["damping"], [*_PAIR, "alpha", "steps"], _PAIR, against_undamped)
    if "sensitivity" in records:
        table, images = _per_group(records["sensitivity"], ["horizon"], _sensitivity), records["sensitivity"]
        if "sensitivity_worst" in records:
            table = table.merge(_per_group(records["sensitivity_worst"], ["horizon", "t"], _worst), how="left")
            images = images.merge(records["sensitivity_worst"], how="left")
            yield "sensitivity_worst_paired", worst_paired(records["sensitivity_worst"])
        yield "sensitivity", table if "worst_gain" in table else table.assign(worst_gain=np.nan)
        yield ("sensitivity_images", images.sort_values(["image", "horizon", "t"], ascending=[True, True, False]))
        yield "sensitivity_bands", _per_group(records["sensitivity_bands"], ["horizon", "frequency"], _bands)


def summarize(records: Tables, precisions: Mapping[str, str] = {}) -> dict[str, pd.DataFrame]:  # noqa: B006
    """Make every table that the records allow, with the interval columns last. `precisions` is by kind of work."""
    return {
        name: table[sorted(table.columns, key=lambda column: column.endswith(("_low", "_high")))]
        for name, table in _tables(records, tangents_match(precisions))
        if len(table)
    }
