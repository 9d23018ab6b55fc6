"""The Optax loop. A step depends only on its number, so a resumed run equals an uninterrupted one."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxpure import files, hosts
from jaxpure.errors import InputError, RunError

_Network = TypeVar("_Network", bound=nnx.Module)
Loss = Callable[[Any, Any], Float[Array, ""]]


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))


def _everywhere(tree: Any) -> Any:
    """Every host holds the same values, so nothing is sent between them."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(_sharding(), np.asarray(x)), tree)


def update_program(network: nnx.Module, loss: Loss, optimizer: Any, ema: float | None) -> tuple[Any, Any]:
    """The compiled `update(state, batch, step)`, which divides the batch among all devices, and the first state."""
    graph = nnx.graphdef(network)
    params, statistics = nnx.to_pure_dict(nnx.state(network, nnx.Param)), nnx.state(network, nnx.Not(nnx.Param))

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=_sharding())
    def update(state: Any, batch: Any, step: Array) -> tuple[Any, Array]:
        params, statistics, moments, average = state
        batch = jax.lax.with_sharding_constraint(batch, _sharding("batch"))

        def objective(params: Any) -> tuple[Array, Any]:
            current = nnx.merge(graph, params, statistics, copy=True)
            return loss(current, batch), nnx.state(current, nnx.Not(nnx.Param))

        (value, statistics), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        if ema:
            # The memory grows with the run, so that a short one does not average in its random start.
            average = optax.incremental_update(params, average, 1 - jax.numpy.minimum(ema, step / (step + 9)))
        return (params, statistics, moments, average), value

    return update, (params, statistics, optimizer.init(params), params if ema else None)


def read_losses(folder: Path) -> Float[np.ndarray, " steps"]:
    """The loss of every step up to the newest checkpoint or a little beyond; NaN where none was kept."""
    return (
        np.loadtxt(folder / "loss.csv", delimiter=",", skiprows=1, ndmin=2)[:, 1]
        if (folder / "loss.csv").exists()
        else np.empty(0)
    )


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
    ema: float | None = None,
) -> _Network:
    """Minimise `loss(network, batch_at(step))`, going on from the newest checkpoint under `folder`.

    With `ema`, the result is the moving average of the weights at that decay.
    """
    network.train()
    update, state = update_program(network, loss, optimizer, ema)
    checkpoints = folder.absolute() / "checkpoints"
    checkpoints.mkdir(exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, create=False, enable_async_checkpointing=False, multiprocessing_options=hosts.alone()
    )
    with ocp.CheckpointManager(checkpoints, options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            try:
                leaves = manager.restore(done, args=ocp.args.StandardRestore(_leaves(state)))
            except Exception as error:  # Orbax raises bare Exceptions for unreadable arrays.
                raise InputError(f"{checkpoints / str(done)} is damaged. Delete it to go on from before.") from error
            state = jax.tree.unflatten(jax.tree.structure(state), leaves)
        losses = [*read_losses(folder), *[math.nan] * done][:done]
        hosts.meet()
        state = _everywhere(state)
        for step in range(done + 1, steps + 1):
            state, value = update(state, _everywhere(batch_at(step - 1)), step)
            losses.append(float(value))
            if not math.isfinite(losses[-1]):
                raise RunError(f"The loss is not finite at step {step}. Lower --learning-rate, with another --out.")
            if hosts.leads() and (step % save_every == 0 or step == steps):
                rows = (f"{index},{value:.7g}\n" for index, value in enumerate(losses, 1))
                files.write_text(folder / "loss.csv", "step,loss\n" + "".join(rows))
                with files.as_os_errors():
                    manager.save(step, args=ocp.args.StandardSave(_leaves(state)))
            on_step(step, losses[-1])
    params, statistics, _, average = jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x)), state)
    trained = nnx.merge(nnx.graphdef(network), average or params, statistics)
    trained.eval()
    return trained


def _leaves(state: Any) -> list[np.ndarray]:
    return [np.array(leaf) for leaf in jax.tree.leaves(state)]
