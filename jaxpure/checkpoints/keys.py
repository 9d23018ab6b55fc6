"""Filling a network from a family's key table. Every tensor is used and every weight is filled, or it fails."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpure.checkpoints.model import variables
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """A family's PyTorch names.

    Blocks carry their own names (`network.names`). `outer` renames the layers outside them, and `inner` those
    inside, by "Block.layer"; several names there are the parts of one fused layer.
    """

    outer: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inner: Mapping[str, str] = dataclasses.field(default_factory=dict)
    conv1d_attention: bool = False

    def module_names(self, network: Any) -> dict[int, str]:
        """The PyTorch name of each block and outer layer, by the `id` of our module."""
        names = {id(block): name for block, name in zip(network.blocks, network.names, strict=True)}
        for path, module in nnx.iter_modules(network):
            if path and path[0] != "blocks":
                ours = ".".join(map(str, path))
                names[id(module)] = self.outer.get(ours, ours)
        return names

    def entries(self, network: Any) -> Iterator["Entry"]:
        """One entry per variable of the network."""
        for path, variable in variables(network).items():
            if path in self.outer:
                yield Entry(variable, (self.outer[path],), heads=1, unit_axes=0)
                continue
            *layer, leaf = path.split(".")
            heads, unit_axes = 1, 0
            if layer[0] != "blocks":
                names = [self.outer.get(".".join(layer), ".".join(layer))]
            else:
                block, name = network.blocks[int(layer[1])], network.names[int(layer[1])]
                parts = [self.inner.get(f"{type(block).__name__}.{part}", part) for part in layer[2:]]
                names = [f"{name}.{part}" for part in parts[0].split()] if parts else [name]
                heads = getattr(block, "heads", 1)
                unit_axes = int(self.conv1d_attention and hasattr(block, "heads") and leaf == "kernel")
            leaves = {"kernel": "W", "bias": "b"} if ".NIN_" in names[0] else _LEAVES
            yield Entry(variable, tuple(f"{name}.{leaves.get(leaf, leaf)}" for name in names), heads, unit_axes)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One of our variables, and the tensors that it is made of."""

    variable: nnx.Variable
    keys: tuple[str, ...]
    heads: int
    unit_axes: int

    @property
    def _axes(self) -> tuple[int, ...]:
        """Our axes in PyTorch's order. score_sde's `W` is (in, out) already; it is square, so no shape tells."""
        rank = len(self.variable.shape)
        if rank == 4:
            return (3, 2, 0, 1)
        is_transposed = rank == 2 and not self.keys[0].endswith(".W")
        return (1, 0) if is_transposed else tuple(range(rank))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each tensor in the checkpoint."""
        part = (*self.variable.shape[:-1], self.variable.shape[-1] // len(self.keys))
        return tuple(part[axis] for axis in self._axes) + (1,) * self.unit_axes

    def gather(self, tensors: Tensors) -> np.ndarray:
        """Our variable's value: the parts transposed, and interleaved head by head."""
        parts = [
            tensors[key].reshape(self.shape[: len(self._axes)]).transpose(np.argsort(self._axes)) for key in self.keys
        ]
        by_head = [part.reshape(*part.shape[:-1], self.heads, -1) for part in parts]
        return np.concatenate(by_head, axis=-1).reshape(self.variable.shape)

    def scatter(self) -> Tensors:
        """The inverse of `gather`."""
        value = np.asarray(self.variable.get_value())
        by_head = np.split(value.reshape(*value.shape[:-1], self.heads, -1), len(self.keys), axis=-1)
        parts = [part.reshape(*value.shape[:-1], -1).transpose(self._axes).reshape(self.shape) for part in by_head]
        return {key: part.copy() for key, part in zip(self.keys, parts, strict=True)}


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def fill(network: Any, table: KeyTable, tensors: Tensors) -> None:
    """Set every variable of `network` from `tensors`."""
    entries = list(table.entries(network))
    shapes = {key: entry.shape for entry in entries for key in entry.keys}
    problems = {
        "missing": [key for key in shapes if key not in tensors],
        "unknown": [key for key in tensors if key not in shapes],
    }
    if any(problems.values()):
        raise InputError("; ".join(f"{kind} keys {_listed(keys)}" for kind, keys in problems.items() if keys) + ".")
    for key, shape in shapes.items():
        if tensors[key].shape != shape:
            raise InputError(f"{key} has shape {tensors[key].shape}, but the other tensors call for {shape}.")
        if not np.isfinite(tensors[key]).all():
            raise InputError(f"{key} holds values that are not finite.")
    for entry in entries:
        entry.variable.set_value(jnp.asarray(entry.gather(tensors)))


def export(network: Any, table: KeyTable) -> Tensors:
    """The network's weights as the family's PyTorch state dict."""
    return {key: tensor for entry in table.entries(network) for key, tensor in entry.scatter().items()}
