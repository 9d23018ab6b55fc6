"""Dividing images among the devices of this host."""

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpure.devices.memory import memory_of
from jaxpure.devices.stored_programs import StoredJit, may_be_stored, signature, stored_program

_Tree = TypeVar("_Tree")
_fewest_images = contextvars.ContextVar("fewest_images", default=0)


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("images",))


def replicated(tree: _Tree) -> _Tree:
    """The arrays with a copy on every device. Weights placed once are not sent again with each call."""
    return tree if jax.local_device_count() == 1 else jax.device_put(tree, NamedSharding(_mesh(), PartitionSpec()))


def divided(tree: _Tree) -> _Tree:
    """Split the arrays' first axis evenly among the devices. The data do not pass through the host."""
    if jax.local_device_count() == 1:
        return tree
    return jax.device_put(tree, NamedSharding(_mesh(), PartitionSpec("images")))


def gathered(tree: _Tree) -> _Tree:
    """Gather the arrays on this host's first device."""
    return jax.device_put(tree, None if jax.local_device_count() == 1 else jax.local_devices()[0])


def _along(axes: Any, change: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(change, axes, *trees, is_leaf=lambda axis: axis is None)


def _resized(axes: Any, tree: Any, count: int) -> Any:
    """Resize every image axis to `count`, by repeating the last image or cutting the surplus."""

    def resize(axis: int | None, part: Any) -> Any:
        if axis is None:
            return part
        earlier_axes, wanted = (slice(None),) * axis, np.arange(count)
        return jax.tree.map(lambda x: x[(*earlier_axes, wanted.clip(max=x.shape[axis] - 1))], part)

    return _along(axes, resize, tree)


@contextlib.contextmanager
def padded_to(images: int) -> Iterator[None]:
    """Pad smaller batches to this many images, so that they use the program that is already compiled."""
    before = _fewest_images.set(images)
    try:
        yield
    finally:
        _fewest_images.reset(before)


def padded_count(images: int) -> int:
    """The number of images that are computed, padding included, since every device gets the same number."""
    images = max(images, _fewest_images.get())
    return images + -images % jax.local_device_count()


class Sharded:
    """A compiled function that each device runs on its own share of the images, without communication.

    `in_axes` and `out_axes` name the image axis of each argument and result, as for `jax.vmap`.
    """

    def __init__(self, function: Callable[..., Any], in_axes: tuple[Any, ...], out_axes: Any, donate: Any = ()) -> None:
        self._function, self._in_axes, self._out_axes, self._donate = function, in_axes, out_axes, donate
        self._compiled: dict[Any, Any] = {}
        self._stored = StoredJit(function, donate)

    @functools.cached_property
    def program(self) -> Any:
        """The jitted function, for a number of images that is a multiple of the number of devices."""
        if jax.local_device_count() == 1:
            return jax.jit(self._function, donate_argnums=self._donate)
        in_specs, out_specs = (
            _along(axes, lambda axis: PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "images"))
            for axes in (self._in_axes, self._out_axes)
        )
        shared = jax.shard_map(self._function, mesh=_mesh(), in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return jax.jit(shared, donate_argnums=self._donate)

    def _padded(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], int]:
        def sizes(axis: int | None, part: Any) -> list[int]:
            return [] if axis is None else [jnp.shape(x)[axis] for x in jax.tree.leaves(part)]

        count = jax.tree.leaves(_along(self._in_axes, sizes, arguments))[0]
        even = count == padded_count(count)
        return arguments if even else _resized(self._in_axes, arguments, padded_count(count)), count

    def lower(self, *arguments: Any) -> Any:
        """Lower the program for the padded arguments, as `jax.jit` does."""
        return self.program.lower(*self._padded(arguments)[0])

    def __call__(self, *arguments: Any) -> Any:
        arguments, count = self._padded(arguments)
        results = (self._stored if may_be_stored(arguments) else self.program)(*arguments)
        return results if count == padded_count(count) else _resized(self._out_axes, results, count)

    def _executable(self, arguments: tuple[Any, ...]) -> Any:
        if (key := signature(arguments)) not in self._compiled:
            stored = stored_program(self._function, self._donate, arguments)
            self._compiled[key] = stored or self.program.lower(*arguments).compile()
        return self._compiled[key]

    def timed(self, *arguments: Any) -> tuple[Any, float]:
        """The results, still on the device, and the seconds that they took without compiling."""
        arguments, count = self._padded(arguments)
        executable, start = self._executable(arguments), time.perf_counter()
        results = jax.block_until_ready(executable(*arguments))
        seconds = time.perf_counter() - start
        return results if count == padded_count(count) else _resized(self._out_axes, results, count), seconds

    def memory(self, *arguments: Any) -> int:
        """The bytes that each device needs for these arguments."""
        return memory_of(self._executable(self._padded(arguments)[0]))
