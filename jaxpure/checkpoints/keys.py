"""Code that all families share: inferring an architecture from a checkpoint's keys, and filling in its weights."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxpure.checkpoints.model import variables
from jaxpure.checkpoints.reading import Tensors
from jaxpure.errors import InputError

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """The mapping from jaxpure's layer names to a family's PyTorch names.

    Blocks carry their own names (`network.names`), and `blocks` renames them. `outer` renames the layers outside the
    blocks. `inner` renames the layers inside them, by "Block.layer"; a value with several names lists the parts of one
    fused layer.

    Attention's matrices may be convolutions, with `attention_unit_axes` axes of length 1. The output channels of a
    fused `qkv` factor as (head, q/k/v, d) in the "legacy" `qkv_order`, as (q/k/v, head, d) in the "new" order, and as
    (d, q/k/v) in the "interleaved" order. Keys that match `not_weights` describe the architecture, and are skipped when
    the weights are filled in.
    """

    outer: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inner: Mapping[str, str] = dataclasses.field(default_factory=dict)
    blocks: Mapping[str, str] = dataclasses.field(default_factory=dict)
    attention_unit_axes: int = 0
    qkv_order: str = "legacy"
    not_weights: str | None = None

    def module_names(self, network: Any) -> dict[int, str]:
        """The PyTorch name of each block and outer layer, by the `id` of jaxpure's module."""
        names = {id(block): name for block, name in zip(network.blocks, network.names, strict=True)}
        for path, module in nnx.iter_modules(network):
            if path and path[0] != "blocks":
                ours = ".".join(map(str, path))
                names[id(module)] = self.outer.get(ours, ours)
        return names

    def entries(self, network: Any) -> Iterator["Entry"]:
        """Yield one entry for each variable of the network."""
        for path, variable in variables(network).items():
            if path in self.outer:
                yield Entry(variable, (self.outer[path],), heads=1, unit_axes=0)
                continue
            *layer, leaf = path.split(".")
            heads, unit_axes, order = 1, 0, "legacy"
            if layer[0] != "blocks":
                names = [self.outer.get(".".join(layer), ".".join(layer))]
            else:
                block, name = network.blocks[int(layer[1])], network.names[int(layer[1])]
                name = self.blocks.get(name, name)
                parts = [self.inner.get(f"{type(block).__name__}.{part}", part) for part in layer[2:]]
                names = [f"{name}.{part}" for part in parts[0].split()] if parts else [name]
                heads = getattr(block, "heads", 1)
                unit_axes = self.attention_unit_axes if hasattr(block, "heads") and leaf == "kernel" else 0
                order = self.qkv_order if layer[2:] == ["qkv"] else order
            leaves = {"kernel": "W", "bias": "b"} if ".NIN_" in names[0] else _LEAVES
            keys = tuple(f"{name}.{leaves.get(leaf, leaf)}" for name in names)
            yield Entry(variable, keys, heads, unit_axes, order)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One variable of a jaxpure network, and the keys of the checkpoint's tensors that it is made of."""

    variable: nnx.Variable
    keys: tuple[str, ...]
    heads: int
    unit_axes: int
    qkv_order: str = "legacy"

    @property
    def _swapped_factors(self) -> tuple[int, int]:
        """The two outermost factors of the checkpoint's output channels, which are swapped in jaxpure's layout."""
        orders = {"legacy": (1, 1), "new": (3, self.heads), "interleaved": (self.variable.shape[-1] // 3, 3)}
        return orders[self.qkv_order]

    @property
    def _axes(self) -> tuple[int, ...]:
        """jaxpure's axes in PyTorch's order. score_sde's `W` is already (in, out), which its square shape hides."""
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
        """Return the variable's value: the checkpoint's tensors, transposed and interleaved head by head."""
        parts = [
            tensors[key].reshape(self.shape[: len(self._axes)]).transpose(np.argsort(self._axes)) for key in self.keys
        ]
        by_head = [part.reshape(*part.shape[:-1], self.heads, -1) for part in parts]
        value = np.concatenate(by_head, axis=-1).reshape(self.variable.shape)
        return _transpose_last_axis(value, *self._swapped_factors)

    def scatter(self) -> Tensors:
        """The inverse of `gather`."""
        value = _transpose_last_axis(np.asarray(self.variable.get_value()), *reversed(self._swapped_factors))
        by_head = np.split(value.reshape(*value.shape[:-1], self.heads, -1), len(self.keys), axis=-1)
        parts = [part.reshape(*value.shape[:-1], -1).transpose(self._axes).reshape(self.shape) for part in by_head]
        return {key: part.copy() for key, part in zip(self.keys, parts, strict=True)}


def _transpose_last_axis(value: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Transpose the matrix of `rows` by `columns` runs of channels that the last axis holds in row-major order."""
    return value.reshape(*value.shape[:-1], rows, columns, -1).swapaxes(-2, -3).reshape(value.shape)


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def fill(network: Any, table: KeyTable, tensors: Tensors) -> None:
    """Set every variable of `network` from `tensors`. A missing or an unused tensor is an error."""
    entries = list(table.entries(network))
    shapes = {key: entry.shape for entry in entries for key in entry.keys}
    taken = [key for key in tensors if not (table.not_weights and re.fullmatch(table.not_weights, key))]
    problems = {
        "missing": [key for key in shapes if key not in tensors],
        "unknown": [key for key in taken if key not in shapes],
    }
    if any(problems.values()):
        raise InputError("; ".join(f"{kind} keys {_listed(keys)}" for kind, keys in problems.items() if keys) + ".")
    for key, shape in shapes.items():
        if tensors[key].shape != shape:
            raise InputError(
                f"the tensor {key} has shape {tensors[key].shape}, but the other tensors imply the shape {shape}."
            )
        if not np.isfinite(tensors[key]).all():
            raise InputError(f"the tensor {key} contains NaN or infinite values.")
    for entry in entries:
        entry.variable.set_value(jax.device_put(entry.gather(tensors)))  # `jnp.asarray` compiles for each shape.


def export(network: Any, table: KeyTable) -> Tensors:
    """The network's weights as the family's PyTorch state dict."""
    return {key: tensor for entry in table.entries(network) for key, tensor in entry.scatter().items()}


def indices(tensors: Tensors, pattern: str) -> list[int]:
    """The distinct numbers that the pattern's group matches at the start of a key, in order."""
    return sorted({int(match[1]) for key in tensors if (match := re.match(pattern, key))})


def encoder_levels(widths: list[int], attends: list[bool], level_count: int) -> dict[str, Any]:
    """The configuration of an encoder whose levels have the same number of blocks, with one block between levels."""
    period = (len(widths) + 1) // level_count
    return {
        "widths": tuple(widths[::period]),
        "blocks": period - 1,
        "attention_levels": tuple(level for level, flag in enumerate(attends[::period]) if flag),
    }


def size_attending_at_16(attention_levels: Sequence[int]) -> int:
    """The image size at which attention starts at 16x16, as in the models of score_sde and improved-diffusion."""
    return 16 << attention_levels[0] if attention_levels else 32
