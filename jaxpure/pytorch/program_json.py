"""A `Program` as JSON. Reading one builds only the types that are listed here, and runs no code."""

import base64
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxpure.pytorch.calls import Call, Named, Result
from jaxpure.pytorch.comparison import Agreement
from jaxpure.pytorch.program import Program

_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Program, Call, Named, Result, Agreement)}
_TORCH_NAMES = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format)
}


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(f"{array.dtype} {array.shape}".encode() + array.tobytes()).hexdigest()


class ProgramJson:
    """Converts both ways. An array that equals one of the module's `constants` is stored as its hash alone."""

    def __init__(self, constants: Sequence[Tensor]) -> None:
        self._constants = constants

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = (tensor.detach().numpy() for tensor in self._constants if tensor.dtype != torch.bfloat16)
        return {_digest(array): array for array in arrays}

    def encoded(self, value: Any) -> Any:
        """The value for `json.dumps`. A type that could not be read back exactly raises a `TypeError`."""
        kind = type(value)
        if kind in (type(None), bool, int, float, str):
            return value
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is list:
            return [self.encoded(each) for each in value]
        if kind is tuple:
            return {"tuple": self.encoded(list(value))}
        if kind is dict:
            return {"dict": self.encoded([list(item) for item in value.items()])}
        if kind in _RECORDS.values():
            names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(value)]
            return {kind.__name__: [self.encoded(getattr(value, name)) for name in names]}
        if kind is np.ndarray and (digest := _digest(value)) in self._arrays:
            return {"constant": [digest]}
        if kind is np.ndarray:
            return {"array": [value.dtype.name, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
        if isinstance(value, np.dtype):
            return {"dtype": [value.name]}
        if _TORCH_NAMES.get(str(value)) is value:
            return {"torch": [str(value)]}
        raise TypeError(f"A {kind.__name__} cannot be stored.")

    def decoded(self, tagged: dict[str, Any]) -> Any:
        """The `object_hook` for `json.loads`. Anything unknown raises a `LookupError`, `TypeError` or `ValueError`."""
        ((tag, parts),) = tagged.items()
        match tag, parts:
            case "tuple", _:
                return tuple(parts)
            case "complex", _:
                return complex(*parts)
            case "dict", _:
                return dict(parts)
            case "constant", [digest]:
                return self._arrays[digest].copy()
            case "array", [dtype, shape, data]:
                return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
            case "dtype", [name]:
                return np.dtype(name)
            case "torch", [name]:
                return _TORCH_NAMES[name]
        return _RECORDS[tag](*parts)
