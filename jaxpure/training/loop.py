"""The Optax loop. A step depends only on its number, so a resumed run takes the steps of an uninterrupted one."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jaxtyping import Float

from jaxpure.activity import doing
from jaxpure.checkpoints.store import without_other_hosts
from jaxpure.devices import hosts
from jaxpure.devices.stopping import Stopped, saving_before_a_stop, stop_request
from jaxpure.errors import InputError, RunError
from jaxpure.runs.progress import Meter
from jaxpure.storage import files
from jaxpure.training.update import Loss, Updates, update_program

_Network = TypeVar("_Network", bound=nnx.Module)


def read_losses(folder: Path) -> Float[np.ndarray, " steps"]:
    """The loss of every step up to the newest checkpoint or a little beyond; NaN where no loss was stored."""
    path = folder / "loss.csv"
    return np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)[:, 1] if path.exists() else np.empty(0)


def shown_on(meter: Meter, steps: int) -> Callable[[int, float], None]:
    """An `on_step` for `fit` that shows the step and its loss."""
    meter.begin(steps, "steps")
    return lambda step, loss: meter.reach(step, f"loss {loss:.4g}")


@doing("Training", compiles="the training step")
def fit(
    network: _Network,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    batch_at: Callable[[int], Any],
    *,
    steps: int,
    folder: Path,
    save_every: int,
    on_step: Callable[[int, float], None],
    precision: str = "float32",
    ema: float | None = None,
) -> _Network:
    """Minimise `loss(network, batch_at(step))`, resuming from the newest checkpoint under `folder`.

    With `ema`, the result is the moving average of the weights at that decay.
    """
    network.train()
    update, state = update_program(network, loss, optimizer, ema, precision)
    checkpoints = folder.absolute() / "checkpoints"
    checkpoints.mkdir(exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, create=False, enable_async_checkpointing=False, multiprocessing_options=without_other_hosts()
    )
    # Hosts that are asked to stop notice it at different steps, and none can finish a step without the others.
    is_alone = jax.process_count() == 1
    with saving_before_a_stop(is_alone), ocp.CheckpointManager(checkpoints, options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            try:
                leaves = manager.restore(done, args=ocp.args.StandardRestore(_leaves(state)))
            except Exception as error:  # Orbax raises bare Exceptions for unreadable arrays.
                raise InputError(
                    f"The checkpoint {checkpoints / str(done)} is damaged. Delete it, and run the command again to "
                    "resume from the previous checkpoint."
                ) from error
            state = jax.tree.unflatten(jax.tree.structure(state), leaves)
        losses = [*read_losses(folder), *[math.nan] * done][:done]
        hosts.meet()
        updates = Updates(update, state)
        for step in range(done + 1, steps + 1):
            stops = stop_request.made
            saves = step % save_every == 0 or step == steps or (stops and is_alone)
            for value in updates.take(batch_at(step - 1), step) + (updates.finish() if saves else []):
                losses.append(value)
                if not math.isfinite(value):
                    advice = "Train again in a new --out folder, with a lower --learning-rate if the command has one."
                    raise RunError(f"The loss is not finite at step {len(losses)}. {advice}")
                on_step(len(losses), value)
            if saves and hosts.leads():
                rows = (f"{index},{value:.7g}\n" for index, value in enumerate(losses, 1))
                files.write_text(folder / "loss.csv", "step,loss\n" + "".join(rows))
                with files.as_os_errors():
                    manager.save(step, args=ocp.args.StandardSave(_leaves(updates.state)))
            if stops:
                raise Stopped
    params, statistics, _, average = jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x)), updates.state)
    trained = nnx.merge(nnx.graphdef(network), average or params, statistics)
    trained.eval()
    return trained


def _leaves(state: Any) -> list[np.ndarray]:
    return [np.array(leaf) for leaf in jax.tree.leaves(state)]
