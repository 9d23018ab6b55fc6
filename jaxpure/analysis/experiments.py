"""The paper's four experiments, each as chains added to a tree and a reader of the tree's outcome."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxpure.analysis.gains import entries_at
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.lanes import Outcome
from jaxpure.diffusion.noise import COUPLINGS, Stream
from jaxpure.diffusion.sampler import Sampler, damped
from jaxpure.diffusion.tree import Tree

Records = dict[str, pd.DataFrame]
"""Tables by name, with a row per image and measurement."""

_STRIP_LEVELS = 7


@dataclasses.dataclass(frozen=True)
class Batch:
    """Images under measurement. `sources` has "clean" and, if needed, "attacked"; `examples` get pictures."""

    ids: Int[np.ndarray, " batch"]
    sources: Mapping[str, Float[np.ndarray, "batch h w c"]]
    labels: Int[np.ndarray, " batch"] | None = None
    predict: Callable[[Any], Int[np.ndarray, " batch"]] | None = None
    examples: int = 0


Reader = Callable[[Outcome, Batch], Records]


def per_image(ids: np.ndarray, rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """A table from rows whose values are constants, or arrays with an entry per image."""
    rows = list(rows)

    def column(key: str) -> Any:
        values = [row[key] for row in rows]
        if np.ndim(values[0]) > 1:
            return [picture.ravel() for pictures in values for picture in pictures[: len(ids)]]
        return np.concatenate([np.broadcast_to(value, len(ids)) for value in values])

    return pd.DataFrame({"image": np.tile(ids, len(rows))} | {key: column(key) for key in rows[0]})


def joined(results: Sequence[Records]) -> Records:
    """Tables of one name, one below the other."""
    names = dict.fromkeys(name for records in results for name in records)
    return {
        name: pd.concat([records[name] for records in results if name in records], ignore_index=True) for name in names
    }


def _pair(
    tree: Tree,
    sampler: Sampler,
    horizon: int,
    coupling: str,
    *,
    control: bool = False,
    damping: tuple[float, int] = (1.0, 0),
) -> tuple[list[int], list[int]]:
    """The states of a clean image and of its twin, which is attacked unless this is the null control."""
    steps = damped(sampler.steps(horizon), *damping)
    clean = tree.root("clean", horizon)
    twin = clean if control else tree.root("attacked", horizon)
    return (
        tree.chain(clean, steps, Stream.REVERSE),
        tree.chain(twin, steps, COUPLINGS[coupling], kick=0.0 if control else None),
    )


def trajectory(
    tree: Tree, sampler: Sampler, coupling: str, horizons: Sequence[int], *, control: bool = False
) -> Reader:
    """d_t = ‖x_t - x_t^adv‖ at every level, and the states themselves at a few levels."""
    gaps, strips = [], []
    for horizon in horizons:
        pairs = list(
            zip(sampler.levels(horizon), *_pair(tree, sampler, horizon, coupling, control=control), strict=True)
        )
        gaps += [(horizon, t, tree.gap(clean, twin)) for t, clean, twin in pairs]
        shown = np.unique(np.linspace(0, len(pairs) - 1, 0 if control else _STRIP_LEVELS).round().astype(int))
        strips += [(horizon, t, tree.keep(clean), tree.keep(twin)) for t, clean, twin in (pairs[i] for i in shown)]

    def read(outcome: Outcome, batch: Batch) -> Records:
        rows = ({"coupling": coupling, "horizon": h, "t": t, "distance": outcome.gaps[gap]} for h, t, gap in gaps)
        records = {"trajectory_control" if control else "trajectory": per_image(batch.ids, rows)}
        if strips and batch.examples:
            pictures = (
                {"coupling": coupling, "horizon": h, "t": t, "clean": outcome.states[a], "attacked": outcome.states[b]}
                for h, t, a, b in strips
            )
            records["trajectory_states"] = per_image(batch.ids[: batch.examples], pictures)
        return records

    return read


def injection(
    tree: Tree,
    sampler: Sampler,
    coupling: str,
    horizons: Sequence[int],
    epsilons: Sequence[float],
    positions: Sequence[float],
) -> Reader:
    """R = ‖x̃₀ - x₀‖ / ε after a push of length ε at level H (1 - q). `epsilons` of (0,) is the null control."""
    cells = []
    for horizon in horizons:
        steps = sampler.steps(horizon)
        base = tree.chain(tree.root("clean", horizon), steps, Stream.REVERSE)
        entries = zip(positions, entries_at(sampler, horizon, positions), strict=True)
        for (q, index), epsilon in itertools.product(entries, epsilons):
            branch = tree.chain(base[index], steps[index:], COUPLINGS[coupling], kick=epsilon)
            cell = {"coupling": coupling, "horizon": horizon, "epsilon": epsilon, "q": q, "t": steps[index].t}
            cells.append((cell, tree.gap(base[-1], branch[-1])))

    def read(outcome: Outcome, batch: Batch) -> Records:
        table = per_image(batch.ids, (cell | {"gap": outcome.gaps[gap]} for cell, gap in cells))
        if not any(epsilons):
            return {"injection_control": table}
        return {"injection": table.assign(ratio=table.gap / table.epsilon)}

    return read


def verdicts(
    tree: Tree,
    sampler: Sampler,
    coupling: str,
    horizons: Sequence[int],
    dampings: Sequence[tuple[float, int]] | None = None,
) -> Reader:
    """Predicted classes before and after purification: the horizon experiment or, with `dampings`, damping.

    Each damping is (a, K). The undamped row, (1, 0), is always among them.
    """
    cells = []
    for horizon, damping in itertools.product(horizons, dict.fromkeys([(1.0, 0), *(dampings or ())])):
        clean, twin = _pair(tree, sampler, horizon, coupling, damping=damping)
        cell = {"coupling": coupling, "horizon": horizon, "alpha": damping[0], "steps": damping[1]}
        cells.append((cell, tree.keep(clean[-1]), tree.keep(twin[-1])))

    def read(outcome: Outcome, batch: Batch) -> Records:
        predict = batch.predict
        assert predict is not None
        inputs = {"label": batch.labels} | {f"input_{name}": predict(x) for name, x in batch.sources.items()}
        rows = (
            cell | inputs | {name: predict(to_images(outcome.states[n])) for name, n in (("clean", a), ("attacked", b))}
            for cell, a, b in cells
        )
        table = per_image(batch.ids, rows)
        return {"horizon": table.drop(columns=["alpha", "steps"])} if dampings is None else {"damping": table}

    return read
