"""Following a tensor back through the calls that only move its entries."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpure.pytorch.calls import Call, Named

Shape = tuple[int, ...]

_RESHAPES = {f"{name}.default" for name in ("alias", "clone", "expand", "unsqueeze", "view")}
_RESHAPES |= {"squeeze.dim", "squeeze.dims"}
_REARRANGEMENTS: dict[str, Callable[..., np.ndarray]] = {
    "permute.default": np.transpose,
    "select.int": lambda places, dim, index: places.take(index, dim),
    "slice.Tensor": lambda places, dim, *bounds: places[(*[slice(None)] * (dim % places.ndim), slice(*bounds))],
}


class Origin(NamedTuple):
    """A tensor as `source.ravel()[places] * factor`."""

    source: Named
    places: np.ndarray
    factor: float


def constant_factor(call: Call) -> float | None:
    """The number by which the call multiplies its first operand, if that is all it does."""
    if call.operator not in ("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar"):
        return None
    tensor, number = call.arguments
    if not isinstance(tensor, Named) or not isinstance(number, int | float) or not number:
        return None
    return number if call.operator.startswith("mul") else 1 / number


class Graph:
    """The shape of each tensor of a program, and the call that makes it."""

    def __init__(self, calls: Sequence[Call], given: Mapping[str, Shape]) -> None:
        self._shapes = {**given, **{result.name: result.shape for call in calls for result in call.results.values()}}
        self._makers = {call.results[0].name: call for call in calls if 0 in call.results}

    def shape(self, tensor: Named) -> Shape:
        """The tensor's shape in PyTorch."""
        return self._shapes[tensor.name]

    def size(self, tensor: Named) -> int:
        """The number of the tensor's entries."""
        return math.prod(self.shape(tensor))

    def _only_reshapes(self, call: Call) -> bool:
        return call.operator in _RESHAPES and self.size(call.arguments[0]) == math.prod(call.results[0].shape)

    def maker(self, tensor: Any) -> Call | None:
        """The call that computes the tensor's entries in this order, though perhaps in another shape."""
        call = self._makers.get(tensor.name) if isinstance(tensor, Named) else None
        while call and self._only_reshapes(call):
            call = self._makers.get(call.arguments[0].name)
        return call

    def origin(self, tensor: Named) -> Origin:
        """The earliest tensor of which this one is a rearranged and scaled part."""
        steps, factor = [], 1.0
        while call := self._makers.get(tensor.name):
            scale = constant_factor(call)
            if not (scale or self._only_reshapes(call) or call.operator in _REARRANGEMENTS):
                break
            steps.append(call)
            factor *= scale or 1
            tensor = call.arguments[0]
        places = np.arange(self.size(tensor)).reshape(self.shape(tensor))
        for call in reversed(steps):
            if call.operator in _REARRANGEMENTS:
                places = _REARRANGEMENTS[call.operator](places, *call.arguments[1:])
            places = places.reshape(call.results[0].shape)
        return Origin(tensor, places, factor)
