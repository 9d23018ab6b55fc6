"""The places where Python reads a tensor's values, as `if t > 0`, `table[t]` and `nonzero` do.

`torch.export` has no values, and fails at each of them. Values that depend on neither the image nor any noise are the
same in every call. So they are recorded in a real run, and given back to the module while it is exported.
"""

import collections
import copy
import itertools
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self

import jax
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxpure.errors import line_of_user

TO_PYTHON = {"numpy", "tolist", "__array__"}
"""The methods that give Python a tensor's values without dispatching an operator."""
_OF_THE_SHAPE_ALONE = {
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def reads_values(operator: Any, args: Any) -> bool:
    """Whether the operator gives Python a number, or a shape, that depends on the values in a tensor."""
    if operator is torch.ops.aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _Spliced(tuple):
    """Several indices that replace one mask."""


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply the function to each tensor among a call's arguments or results, the bounds of a slice included."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, slice):
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        parts = [_mapped(function, each) for each in value]
        return type(value)(each for part in parts for each in (part if isinstance(part, _Spliced) else [part]))
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, value)
    return found


class _Dependence(TorchDispatchMode):
    """Follows which memory depends on the inputs or on noise, and notes the `numbers` that are read from tensors."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._varying = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs}
        self.numbers: list[tuple[Tensor, Any]] = []
        self.shapes_by_values = False

    def varies(self, value: Any) -> bool:
        """Whether any tensor in the value may be different for another image, or under other noise."""
        return any(StorageWeakRef(tensor.untyped_storage()) in self._varying for tensor in _tensors(value))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operator(*args, **(kwargs or {}))
        is_aten = getattr(operator, "namespace", None) == "aten"
        given = (args[1:] if is_aten and operator.overloadpacket.__name__ in _OF_THE_SHAPE_ALONE else args, kwargs)
        if not is_aten or torch.Tag.nondeterministic_seeded in operator.tags or self.varies(given):
            named = zip(operator._schema.arguments, args, strict=False) if hasattr(operator, "_schema") else ()
            written = [value for formal, value in named if formal.alias_info and formal.alias_info.is_write]
            changed = _tensors([jax.tree.leaves(results), written])
            self._varying |= {StorageWeakRef(tensor.untyped_storage()) for tensor in changed}
        if is_aten and reads_values(operator, args):
            if isinstance(results, bool | int | float | complex):
                self.numbers += [(tensor, results) for tensor in _tensors(args)]
            else:
                self.shapes_by_values = True
        return results


class Read(NamedTuple):
    """What a real run found at one call. `line` is the module's line of code if the values vary, and else None.

    The call is made with `arguments` in place of the tensors at those positions. Without any, `result` replaces it.
    """

    line: str | None
    result: Any
    arguments: dict[int, Any]


Reads = dict[Hashable, Read]


class _ByPlace(TorchFunctionMode):
    """Identifies a call by the module's stack of source lines, and by how often that stack has made the same call."""

    def __enter__(self) -> Self:
        self._root, self._counts = sys._getframe(1), collections.Counter[Hashable]()
        return super().__enter__()

    def _frames(self) -> list[tuple[Any, int]]:
        inside = itertools.takewhile(lambda step: step[0] is not self._root, traceback.walk_stack(sys._getframe()))
        skipped = ("torch.", "jaxpure.")
        return [step for step in inside if not step[0].f_globals.get("__name__", "").startswith(skipped)]

    def _place(self, name: str) -> Hashable:
        lines = (name, *((frame.f_code, line) for frame, line in self._frames()))
        self._counts[lines] += 1
        return lines, self._counts[lines]


class Recording(_ByPlace):
    """Runs a module on real `inputs`, and keeps its `reads`."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.reads: Reads = {}
        self.dependence = _Dependence(inputs)

    def _line(self) -> str:
        frames = traceback.StackSummary.extract(self._frames()[::-1])
        return line_of_user(frames) or "".join(f"{frame.filename}, line {frame.lineno}" for frame in frames[-1:])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, seen = getattr(function, "__name__", ""), self.dependence
        place, seen.numbers, seen.shapes_by_values = self._place(name), [], False
        result = function(*args, **(kwargs or {}))
        given = _tensors((args, kwargs))
        plain = {id(tensor): number for tensor, number in seen.numbers}
        numbers = [tensor for tensor in given if id(tensor) in plain]
        takes_by_mask = name == "__getitem__" or (name == "__setitem__" and getattr(args[2], "ndim", 0))
        masks = [index for index in _tensors(args[1]) if _is_mask(index) and index.ndim] if takes_by_mask else []
        is_python = result is not None and not _tensors(jax.tree.leaves(result))
        if name == "tolist":  # A tensor that is being exported calls item() on each entry instead.
            line = self._line() if seen.varies(given) else None
            self.reads |= {self._place("item"): Read(line, entry, {}) for entry in jax.tree.leaves(result)}
        elif name in TO_PYTHON or (seen.numbers and is_python) or (seen.shapes_by_values and not masks):
            kept = copy.deepcopy(_mapped(Tensor.detach, result))
            self.reads[place] = Read(self._line() if seen.varies(given) else None, kept, {})
        elif numbers or masks:
            plain |= {id(mask): _Spliced(mask.nonzero(as_tuple=True)) for mask in masks}
            arguments = {position: plain[id(each)] for position, each in enumerate(given) if id(each) in plain}
            self.reads[place] = Read(self._line() if seen.varies([numbers, masks]) else None, None, arguments)
        return result


class Replaying(_ByPlace):
    """Answers the recorded reads during an export. `lines` gathers those among them whose values vary."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads
        self.lines: dict[str, None] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        read = self._reads.get(self._place(name))
        if read is None:
            return function(*args, **(kwargs or {}))
        if read.line is not None:
            self.lines[read.line] = None
        if not read.arguments:
            return _mapped(Tensor.clone, read.result) if _tensors(read.result) else copy.deepcopy(read.result)
        if name in ("__getitem__", "__setitem__") and isinstance(args[1], Tensor):
            args = (args[0], (args[1],), *args[2:])
        positions = itertools.count()
        args, kwargs = _mapped(lambda tensor: read.arguments.get(next(positions), tensor), (args, kwargs or {}))
        return function(*args, **kwargs)
