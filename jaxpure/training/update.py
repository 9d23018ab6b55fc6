"""One update of the weights, on all devices and within their memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxpure.devices.memory import out_of_memory, with_first_that_fits
from jaxpure.errors import HOST_LOST, RunError
from jaxpure.models.tuning import cast_layers

Loss = Callable[[Any, Any], Float[Array, ""]]
"""`loss(network, batch)`. The arrays of a `jax.tree_util.Partial` become arguments of the program, not constants."""


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))


def _everywhere(tree: Any) -> Any:
    """Replicate a pytree on all devices. Every host holds the same values, so nothing is sent between hosts."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(_sharding(), np.asarray(x)), tree)


def update_program(
    network: nnx.Module, loss: Loss, optimizer: Any, ema: float | None, precision: str
) -> tuple[Any, Any]:
    """The compiled `update(state, batch, step, parts)` and the first state.

    The batch is processed in `parts` equal parts, one after another, each divided among all devices. The
    layers compute in `precision`, from weights that stay float32.
    """
    graph = nnx.graphdef(network)
    params, statistics = nnx.to_pure_dict(nnx.state(network, nnx.Param)), nnx.state(network, nnx.Not(nnx.Param))

    @functools.partial(jax.value_and_grad, has_aux=True)
    def objective(params: Any, loss: Loss, statistics: Any, part: Any) -> tuple[Array, Any]:
        current = nnx.merge(graph, params, statistics, copy=True)
        cast_layers(current, precision)
        value = loss(current, jax.lax.with_sharding_constraint(part, _sharding("batch")))
        return value, nnx.state(current, nnx.Not(nnx.Param))

    def in_parts(params: Any, loss: Loss, statistics: Any, batch: Any, parts: int) -> Any:
        def add(carry: Any, part: Any) -> tuple[Any, Array]:
            (value, statistics), gradients = objective(params, loss, carry[0], part)
            return (statistics, optax.tree.add_scale(carry[1], 1 / parts, gradients)), value

        split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        (statistics, gradients), values = jax.lax.scan(add, (statistics, optax.tree.zeros_like(params)), split)
        return (values.mean(), statistics), gradients

    @functools.partial(jax.jit, static_argnums=4, donate_argnums=1, out_shardings=_sharding())
    def update(loss: Loss, state: Any, batch: Any, step: Array, parts: int) -> tuple[Any, Array]:
        params, statistics, moments, average = state
        differentiate = objective if parts == 1 else functools.partial(in_parts, parts=parts)
        (value, statistics), gradients = differentiate(params, loss, statistics, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        if ema:
            # The decay rises with the step, so that a short run does not average in its random start.
            average = optax.incremental_update(params, average, 1 - jax.numpy.minimum(ema, step / (step + 9)))
        return (params, statistics, moments, average), value

    frozen = _everywhere(loss) if isinstance(loss, jax.tree_util.Partial) else jax.tree_util.Partial(loss)
    return functools.partial(update, frozen), (params, statistics, optimizer.init(params), params if ema else None)


class Updates:
    """Runs the training steps. The first step finds into how many parts the batch must be split to fit the devices.

    A step's loss is read once the next has been sent, so that the device never waits for the host.
    """

    def __init__(self, update: Any, state: Any) -> None:
        self.state, self._update, self._parts = state, update, 0
        self._unread: list[Array] = []

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if out_of_memory(error) and self._parts:  # The state was donated, so this step cannot be tried again.
                raise RunError(
                    "The device ran out of memory during a training step. Run the same command again to resume."
                ) from error
            if jax.process_count() > 1 and not out_of_memory(error):
                raise RunError(f"{str(error).splitlines()[0]}\n{HOST_LOST}") from error
            raise

    def _in(self, parts: int, state: Any, batch: Any, step: int) -> Array:
        with self._explaining_failure():
            state, value = self._update(state, _everywhere(batch), step, parts)
            if not self._parts:
                value.block_until_ready()
        self.state, self._parts = state, parts
        return value

    def _first(self, batch: Any, step: int) -> Array:
        size = len(jax.tree.leaves(batch)[0])
        return with_first_that_fits(
            lambda at_once: self._in(size // at_once, _everywhere(self.state), batch, step),
            [at_once for at_once in range(size, 0, -1) if size % at_once == 0],
            "{} images of a batch at a time".format,
        )

    def take(self, batch: Any, step: int) -> list[float]:
        """Start the update of `state`, and return the losses of earlier steps that have not been read yet."""
        value = self._in(self._parts, self.state, batch, step) if self._parts else self._first(batch, step)
        earlier, self._unread = self.finish(), [value]
        return earlier

    def finish(self) -> list[float]:
        """Wait for the unread losses."""
        with self._explaining_failure():
            losses, self._unread = [float(value) for value in self._unread], []
        return losses
