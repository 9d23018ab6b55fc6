"""The Optax loop. A step depends only on its number, so a resumed run equals an uninterrupted one."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jaxtyping import Array, Float

_Network = TypeVar("_Network", bound=nnx.Module)


def fit(
    network: _Network,
    loss: Callable[[_Network, Any], Float[Array, ""]],
    optimizer: optax.GradientTransformation,
    batch_at: Callable[[int], Any],
    *,
    steps: int,
    folder: Path,
    save_every: int,
    on_step: Callable[[int, float], None],
) -> _Network:
    """Minimise `loss(network, batch_at(step))`, going on from the newest checkpoint in `folder`."""
    network.train()
    graph = nnx.graphdef(network)
    params, statistics = nnx.to_pure_dict(nnx.state(network, nnx.Param)), nnx.state(network, nnx.Not(nnx.Param))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Any) -> tuple[Any, Array]:
        params, statistics, moments = state

        def objective(params: Any) -> tuple[Array, Any]:
            current = nnx.merge(graph, params, statistics, copy=True)
            return loss(current, batch), nnx.state(current, nnx.Not(nnx.Param))

        (value, statistics), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), statistics, moments), value

    state = (params, statistics, optimizer.init(params))
    with ocp.CheckpointManager(folder.absolute(), options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        done = manager.latest_step() or 0
        if done:
            leaves = manager.restore(done, args=ocp.args.StandardRestore(_leaves(state)))
            state = jax.tree.unflatten(jax.tree.structure(state), leaves)
        for step in range(done + 1, steps + 1):
            state, value = update(state, batch_at(step - 1))
            if step % save_every == 0 or step == steps:
                manager.save(step, args=ocp.args.StandardSave(_leaves(state)))
            on_step(step, float(value))
    trained = nnx.merge(graph, *state[:2])
    trained.eval()
    return trained


def _leaves(state: Any) -> list[np.ndarray]:
    """Host copies: the device buffers are donated to the next step while Orbax may still be writing."""
    return [np.array(leaf) for leaf in jax.tree.leaves(state)]
