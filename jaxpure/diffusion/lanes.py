"""Running a packed tree: one `lax.scan` over its table, vmapped over lanes, in which the network appears once."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.chain import noised
from jaxpure.diffusion.noise import Stream, direction, normal, norms
from jaxpure.diffusion.packing import SPARE, Packing, Table
from jaxpure.diffusion.sampler import Anchor, Sampler
from jaxpure.diffusion.step import Step
from jaxpure.errors import RunError
from jaxpure.protocols import Images, Keys, Progress, Score, as_pytree

Slots = Float[Array, "slots batch h w c"]


class NonFiniteError(RunError):
    """The state of the image at `row` of the batch became NaN or infinite in the step from level `t`."""

    def __init__(self, row: int, t: int) -> None:
        super().__init__(f"The state of image {row} of the batch is not finite after the step from t = {t}.")
        self.row, self.t = row, t


class Outcome(NamedTuple):
    """The distances and states that were requested from a tree."""

    gaps: Float[np.ndarray, "gaps batch"]
    states: dict[int, Float[np.ndarray, "batch h w c"]]


def _scan_segment(
    score: Score, sampler: Sampler, keys: Keys, slots: Slots, table: Table
) -> tuple[Slots, tuple[Float[Array, "rows probes batch"], Bool[Array, "rows lanes batch"]]]:
    def lane(x: Images, image: Images, stream: Array, perturbation: Array, step: Step) -> Images:
        x = x + perturbation.astype(x.dtype) * direction(keys, Stream.DIRECTION, step.t, x)
        return sampler.advance(score, x, step, normal(keys, stream, step.t, x), Anchor(keys, image))

    def scan_step(slots: Slots, row: Table) -> tuple[Slots, tuple[Array, Array]]:
        moved = jax.vmap(lane)(slots[row.source], slots[row.anchor], row.stream, row.perturbation, row.step)
        slots = slots.at[row.target].set(moved)
        gaps = norms(slots[row.probes[:, 0]] - slots[row.probes[:, 1]])
        return slots, (gaps, jnp.isfinite(moved).all((2, 3, 4)) | (row.target == SPARE)[:, None])

    return jax.lax.scan(scan_step, slots, table)


run_segment = Sharded(_scan_segment, (None, None, 0, 1, None), (1, (2, 2)), donate=3)
"""The compiled program. The table is an argument, so a larger grid does not make a larger program."""


def segment_at(packing: Packing, first_row: int) -> Table:
    """The rows of the table that one call runs."""
    return jax.tree.map(operator.itemgetter(slice(first_row, first_row + packing.segment)), packing.table)


def run_tree(
    score: Score,
    sampler: Sampler,
    packing: Packing,
    keys: Keys,
    sources: Mapping[str, Images],
    progress: Progress = lambda evaluations: None,
) -> Outcome:
    """Run every chain for one batch. `sources` holds, by name, the images in [0, 1] that the roots refer to.

    The one program is called a few table rows at a time on donated slots. That gives progress and a prompt Ctrl-C
    without host callbacks, which would keep it out of the compile cache. `progress` counts network evaluations of
    single images.
    """
    score, sampler = replicated((as_pytree(score), sampler))
    starts = jnp.stack([noised(sampler, root.horizon, keys, sources[root.source]) for root in packing.roots])
    slots = jnp.zeros((packing.slots, *starts.shape[1:]), starts.dtype)
    slots = slots.at[np.array(list(packing.roots.values()))].set(starts)
    for source, slot in packing.anchors.items():
        slots = slots.at[slot].set(2 * sources[source] - 1)
    gaps = []

    def collect(table: Table, measured: Array, finite: Array) -> None:
        for row, lane, image in np.argwhere(~np.asarray(finite))[:1]:
            raise NonFiniteError(int(image), int(table.step.t[row, lane]))
        gaps.append(np.asarray(measured).reshape(-1, len(keys)))
        progress(finite.size)

    waiting = None
    for first_row in range(0, len(packing.table.source), packing.segment):
        table = segment_at(packing, first_row)
        slots, (measured, finite) = run_segment(score, sampler, keys, slots, table)
        # Reading each result one call late keeps the device busy while the host looks at it.
        if waiting:
            collect(*waiting)
        waiting = (table, measured, finite)
    if waiting:
        collect(*waiting)
    kept = np.asarray(slots[np.array(list(packing.kept.values()), int)])
    return Outcome(np.concatenate(gaps)[packing.gaps], dict(zip(packing.kept, kept, strict=True)))
