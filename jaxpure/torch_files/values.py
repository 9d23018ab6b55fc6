"""Turning a pickle's recorded calls into values: arrays, dicts, lists, and a `Record` for anything else."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxpure.torch_files import arrays
from jaxpure.torch_files.limits import Allowance
from jaxpure.torch_files.pickles import Call, StorageReference

_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_AROUND_A_TENSOR = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    """An object of the class `name`, or the result of that function. It was neither imported nor called."""

    name: str
    arguments: list[Any] = dataclasses.field(default_factory=list)
    state: Any = None


@dataclasses.dataclass
class Values:
    """Builds each value of one pickle once, so that shared objects stay shared. Tuples become lists.

    `storages` has the elements of each storage by its key. `read_nested` reads a whole file that the pickle holds as
    bytes.
    """

    storages: Mapping[str, np.ndarray]
    allowance: Allowance
    read_nested: Callable[[bytes, int], Any]
    _made: dict[int, Any] = dataclasses.field(default_factory=dict)

    def of(self, item: Any, depth: int) -> Any:
        """The value of an item that is nested `depth` levels deep."""
        if not isinstance(item, Call | dict | list | tuple | set | frozenset):
            return Record(item.name) if isinstance(item, type) and issubclass(item, Call) else item
        self.allowance.check_depth(depth)
        if id(item) not in self._made:
            if isinstance(item, Call):
                self._made[id(item)] = self._result(item, depth + 1)
            elif isinstance(item, dict):
                self._mapping(item, item.items(), depth + 1)
            else:
                values = self._made[id(item)] = []  # Known before it is filled, since it may hold itself.
                values += [self.of(inner, depth + 1) for inner in item]
        return self._made[id(item)]

    def _mapping(self, item: Any, pairs: Iterable[Any], depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        self._made[id(item)] = mapping
        for key, value in pairs:
            self.allowance.take_objects(1)
            mapping[key if isinstance(key, str | int | bytes) else Record("a key")] = self.of(value, depth)
        return mapping

    def _result(self, call: Call, depth: int) -> Any:
        name, arguments = call.name, call.arguments
        if isinstance(call, StorageReference):
            return self.storages[arrays.Storage.at(call).key]
        if name == "torch.storage._load_from_bytes":
            return self.read_nested(self._bytes(arguments[0], depth), depth)
        if name == "torch._tensor._rebuild_from_type_v2":  # A tensor with attributes, or of a subclass.
            name, arguments = arguments[0].name, arguments[2]
        if name in _TENSORS and not any(arguments[6:7]):  # A seventh argument marks values as negated or conjugated.
            return arrays.tensor(self.of(arguments[0], depth), *arguments[1:4])
        if name in _AROUND_A_TENSOR:
            return self.of(arguments[0], depth)
        if name == "_codecs.encode":
            return self._bytes(arguments[0], depth)
        if name in ("__builtin__.bytes", "builtins.bytes") and not arguments:
            return b""
        if name in ("__builtin__.set", "builtins.set") and arguments:
            return self.of(arguments[0], depth)
        if name.startswith("numpy.") and (array := self._numpy(call, depth)) is not None:
            return array
        if name == "collections.OrderedDict":  # Python 2 gave it its items as an argument.
            return self._mapping(call, call.items or (arguments[0] if arguments else ()), depth)
        if call.items:
            return self._mapping(call, call.items, depth)
        record = self._made[id(call)] = Record(name)
        record.arguments, record.state = self.of(call.arguments, depth), self.of(call.state, depth)
        return record

    def _bytes(self, item: Any, depth: int) -> Any:
        """The bytes of an item. Pickle protocol 2 has no bytes type, and writes them as text."""
        value = self.of(item, depth)
        if not isinstance(value, str | bytes | bytearray):
            raise ValueError("an array does not have valid data")
        if not isinstance(value, str):
            return value
        self.allowance.take_bytes(len(value))
        return value.encode("latin1")

    def _numpy(self, call: Call, depth: int) -> np.ndarray | None:
        if call.name.endswith("multiarray.scalar"):
            dtype, raw, shape, fortran = *call.arguments[:2], (), False
        elif call.name.endswith("multiarray._reconstruct"):
            _version, shape, dtype, fortran, raw = call.state
        elif call.name.endswith("numeric._frombuffer") and len(call.arguments) == 4:
            raw, dtype, shape, order = call.arguments
            fortran = order == "F"
        else:
            return None
        if (number_type := arrays.numpy_type(dtype)) is None:
            return None
        return arrays.numpy_array(self._bytes(raw, depth), number_type, shape, fortran=bool(fortran))
