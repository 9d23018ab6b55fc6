"""Unpickling that imports nothing and calls nothing: each call that a pickle asks for is only recorded."""

import io
import pickle
import pickletools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxpure.torch_files.limits import Allowance

_STORES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_FETCHES = {"GET", "BINGET", "LONG_BINGET"}
_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_NEVER_WRITTEN = {"DUP", "EXT1", "EXT2", "EXT4", "NEXT_BUFFER"}


class Call:
    """A call of the class or function `name`, with the state and the items that its result was to be given."""

    name = "an object"
    arguments: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.arguments, call.state, call.items = arguments, None, []
        return call

    def __call__(self, *arguments: Any) -> "Call":
        return Call(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, values: Iterable[Any]) -> None:
        """Record the values that the unpickler appends to a list subclass."""
        for value in values:
            self[len(self.items)] = value


class StorageReference(Call):
    """PyTorch's pointer from a pickle to the bytes of a tensor, which lie outside it."""


class _Extent(NamedTuple):
    objects: int
    depth: int


def _checked(stream: io.BytesIO, allowance: Allowance) -> bytes:
    """The bytes of the stream's next pickle, after checking its opcodes against the limits without building it.

    The unpickler would allocate whatever a length or a memo index asks for, and hash a tuple of any depth. Frames
    are left out: they only guide buffering, and a false one makes the unpickler skip bytes that were checked here.
    """
    whole, begun, pieces = stream.getvalue(), stream.tell(), []
    stack: list[_Extent] = []
    marks: list[int] = []
    memo: dict[Any, _Extent] = {}
    for count, (operation, argument, position) in enumerate(pickletools.genops(stream), 1):
        name, before = operation.name, operation.stack_before
        allowance.take_objects(memo[argument].objects if name in _FETCHES else 1)
        if name in _NEVER_WRITTEN or (name in _STORES and int(argument or 0) > count):
            raise pickle.UnpicklingError(f"the pickle has an unexpected {name} opcode")
        if name == "FRAME":
            pieces.append(whole[begun:position])
            begun = stream.tell()
        elif name in _STORES:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _FETCHES:
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        else:
            marked = pickletools.markobject in before
            start = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
            if start < (marks[-1] if marks else 0):
                raise pickle.UnpicklingError(f"the pickle opcode {name} lacks its operands")
            taken, stack[start:] = stack[start:], []
            if operation.stack_after:
                depths = [part.depth + (index > 0 or name not in _FILLS) for index, part in enumerate(taken)]
                stack.append(_Extent(1 + sum(part.objects for part in taken), max(depths, default=0)))
                allowance.check_depth(stack[-1].depth)
    return b"".join([*pieces, whole[begun : stream.tell()]])


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, allowance: Allowance) -> None:
        super().__init__(io.BytesIO(pickled), encoding="latin1")  # Python 2 wrote an array's bytes as text.
        self.references: list[StorageReference] = []
        self._allowance = allowance
        self._classes: dict[str, type[Call]] = {}

    def find_class(self, module: str, name: str) -> type[Call]:
        full_name = f"{module[:100]}.{name[:100]}"
        if full_name not in self._classes:
            self._allowance.check_names(len(self._classes) + 1)
            self._classes[full_name] = type("Call", (Call,), {"name": full_name})
        return self._classes[full_name]

    def persistent_load(self, address: Any) -> Any:
        if not isinstance(address, tuple) or address[0] not in ("storage", "module"):
            raise pickle.UnpicklingError("the pickle refers to something other than a storage")
        if address[0] == "module":  # The legacy format keeps the source code of a module's class beside it.
            return address[1]
        self.references.append(StorageReference(*address[1:7]))
        return self.references[-1]


def unpickle(stream: io.BytesIO, allowance: Allowance) -> tuple[Any, list[StorageReference]]:
    """The stream's next pickle, of built-in values and `Call`s, and the storages that it refers to."""
    with warnings.catch_warnings(action="ignore"):  # Damaged text causes warnings of unknown escapes.
        unpickler = _Unpickler(_checked(stream, allowance), allowance)
        return unpickler.load(), unpickler.references
