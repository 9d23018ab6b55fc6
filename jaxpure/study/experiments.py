"""The paper's four experiments. Each adds chains to a tree, and returns a function that reads the tree's outcome."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.losses import margin_loss
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.lanes import Outcome
from jaxpure.diffusion.noise import Stream
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.step import damped
from jaxpure.diffusion.tree import Tree
from jaxpure.runs.records import Records, image_table
from jaxpure.study.gains import entries_at

_STRIP_LEVELS = 7
_SECOND_NOISE = {"shared": Stream.REVERSE, "independent": Stream.INDEPENDENT}
"""Under each coupling, the reverse noise of the second chain of a pair. The first always uses `Stream.REVERSE`."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch of images to measure.

    `sources` has "clean" and, if needed, "attacked". For the first `examples` images, states are stored for figures.
    """

    ids: Int[np.ndarray, " batch"]
    sources: Mapping[str, Float[np.ndarray, "batch h w c"]]
    labels: Int[np.ndarray, " batch"] | None = None
    logits: Callable[[Any], Float[np.ndarray, "batch classes"]] | None = None
    examples: int = 0


Reader = Callable[[Outcome, Batch], Records]


def _pair(
    tree: Tree,
    sampler: Sampler,
    horizon: int,
    coupling: str,
    *,
    control: bool = False,
    damping: tuple[float, int] = (1.0, 0),
) -> tuple[list[int], list[int]]:
    """The states of a clean image's chain and of a second one, which is attacked unless this is the null control."""
    steps = damped(sampler.steps(horizon), *damping)
    clean = tree.root("clean", horizon)
    second = clean if control else tree.root("attacked", horizon)
    return (
        tree.chain(clean, steps, Stream.REVERSE),
        tree.chain(second, steps, _SECOND_NOISE[coupling], perturbation=0.0 if control else None),
    )


def trajectory(
    tree: Tree, sampler: Sampler, coupling: str, horizons: Sequence[int], *, control: bool = False
) -> Reader:
    """Add chains that measure d_t = ‖x_t - x_t^adv‖ at every level, and keep their states at a few levels."""
    gaps, strips = [], []
    for horizon in horizons:
        chains = _pair(tree, sampler, horizon, coupling, control=control)
        pairs = list(zip(sampler.levels(horizon), *chains, strict=True))
        gaps += [(horizon, t, tree.gap(clean, second)) for t, clean, second in pairs]
        shown = np.unique(np.linspace(0, len(pairs) - 1, 0 if control else _STRIP_LEVELS).round().astype(int))
        strips += [(horizon, t, tree.keep(clean), tree.keep(second)) for t, clean, second in (pairs[i] for i in shown)]

    def read(outcome: Outcome, batch: Batch) -> Records:
        rows = ({"coupling": coupling, "horizon": h, "t": t, "distance": outcome.gaps[gap]} for h, t, gap in gaps)
        records = {"trajectory_control" if control else "trajectory": image_table(batch.ids, rows)}
        if strips and batch.examples:
            pictures = (
                {"coupling": coupling, "horizon": h, "t": t, "clean": outcome.states[a], "attacked": outcome.states[b]}
                for h, t, a, b in strips
            )
            records["trajectory_states"] = image_table(batch.ids[: batch.examples], pictures)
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
    """Measure R = ‖x̃₀ - x₀‖ / ε for a perturbation of length ε at level H (1 - q). ε = 0 is the null control."""
    wanted = []
    for horizon in horizons:
        steps = sampler.steps(horizon)
        base = tree.chain(tree.root("clean", horizon), steps, Stream.REVERSE)
        entries = zip(positions, entries_at(sampler, horizon, positions), strict=True)
        for (q, index), epsilon in itertools.product(entries, epsilons):
            branch = tree.chain(base[index], steps[index:], _SECOND_NOISE[coupling], perturbation=epsilon)
            settings = {"coupling": coupling, "horizon": horizon, "epsilon": epsilon, "q": q, "t": steps[index].t}
            wanted.append((settings, tree.gap(base[-1], branch[-1])))

    def read(outcome: Outcome, batch: Batch) -> Records:
        table = image_table(batch.ids, (settings | {"gap": outcome.gaps[gap]} for settings, gap in wanted))
        if not any(epsilons):
            return {"injection_control": table}
        return {"injection": table.assign(ratio=table.gap / table.epsilon)}

    return read


def _classes_and_margins(batch: Batch, images: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The columns NAME and NAME_margin, from one pass of the classifier over each name's images."""
    assert batch.logits is not None and batch.labels is not None
    columns = {}
    for name, x in images.items():
        logits = batch.logits(x)
        columns[name] = logits.argmax(-1).astype(np.int32)
        columns[f"{name}_margin"] = -np.asarray(margin_loss(jnp.asarray(logits), jnp.asarray(batch.labels)))
    return columns


def predictions(
    tree: Tree,
    sampler: Sampler,
    coupling: str,
    horizons: Sequence[int],
    dampings: Sequence[tuple[float, int]] | None = None,
) -> Reader:
    """Record classes and margins before and after purification, for the horizon experiment or for `dampings`.

    The margin is the label's logit minus the largest other one.
    Each damping is (a, K). The undamped row, (1, 0), is always among them.
    """
    wanted = []
    for horizon, damping in itertools.product(horizons, dict.fromkeys([(1.0, 0), *(dampings or ())])):
        clean, second = _pair(tree, sampler, horizon, coupling, damping=damping)
        settings = {"coupling": coupling, "horizon": horizon, "alpha": damping[0], "steps": damping[1]}
        wanted.append((settings, tree.keep(clean[-1]), tree.keep(second[-1])))

    def read(outcome: Outcome, batch: Batch) -> Records:
        sources = {f"input_{name}": x for name, x in batch.sources.items()}
        inputs = {"label": batch.labels} | _classes_and_margins(batch, sources)

        def purified(**states: int) -> dict[str, np.ndarray]:
            return _classes_and_margins(
                batch, {name: to_images(outcome.states[state]) for name, state in states.items()}
            )

        rows = (settings | inputs | purified(clean=clean, attacked=attacked) for settings, clean, attacked in wanted)
        table = image_table(batch.ids, rows)
        return {"horizon": table.drop(columns=["alpha", "steps"])} if dampings is None else {"damping": table}

    return read
