"""Running a module so that autograd passes its gradient through rounding, `detach` and `no_grad`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEPS = {"round", "special_round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_DIVISIONS = {"div", "divide"}
_FLOOR_DIVISIONS = {"floor_divide", "__floordiv__", "__ifloordiv__"}
_LEAVING_TORCH = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class _WithGradientOf(torch.autograd.Function):
    """`apply(value, surrogate)` is the value, with the derivative of a surrogate of the same shape."""

    @staticmethod
    def forward(context: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


def _is_computed(thing: Any) -> bool:
    """Whether the value is a tensor with an autograd graph. Whatever depends on the images is, and a weight is not."""
    return isinstance(thing, Tensor) and thing.grad_fn is not None


def _detached(thing: Any) -> Any:
    return thing.detach() if isinstance(thing, Tensor) else thing


def _writes_in_place(name: str) -> bool:
    return name in ("__setitem__", "__ifloordiv__") or (name.endswith("_") and not name.endswith("__"))


def _surrogate(name: str, operands: list[Any], options: dict[str, Any]) -> Callable[..., Tensor] | None:
    """The function of the operands whose derivative replaces that of the named function, if there is one."""
    name = name if name.endswith("__") else name.removesuffix("_")
    if name in _STEPS:
        return lambda x, *_: x.clone()
    if name in _FLOOR_DIVISIONS or (name in _DIVISIONS and options.get("rounding_mode")):
        return lambda a, b: _cloned(a) / b
    if name == "__rfloordiv__":
        return lambda b, a: a / b
    return None


def _cloned(thing: Any) -> Any:
    """Clone a tensor, so that an in-place function cannot overwrite an operand that the backward pass keeps."""
    return thing.clone() if isinstance(thing, Tensor) else thing


def _with_surrogate(function: Any, name: str, operands: list[Any], options: dict[str, Any]) -> Tensor | None:
    """The function's value with its surrogate's derivative, or None if the function keeps its own derivative."""
    if name == "normal" and len(operands) == 2:
        mean, deviation = map(_detached, operands)
        value = function(mean, deviation, **options)
        noise = ((value - mean) / deviation).nan_to_num(0, 0, 0)
        return _WithGradientOf.apply(value, operands[0] + operands[1] * noise)
    if (surrogate := _surrogate(name, operands, options)) is None:
        return None
    value = function(*(_cloned(_detached(operand)) for operand in operands), **options)
    result = _WithGradientOf.apply(value, surrogate(*operands))
    return operands[0].copy_(result) if _writes_in_place(name) else result


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    first: Any = args[0] if args else None
    if _is_computed(first):
        if function in (Tensor.detach, torch.detach, Tensor.data.__get__):
            return first.view_as(first)
        if function in (Tensor.detach_, torch.detach_, Tensor.requires_grad_):
            return first
        if function == Tensor.requires_grad.__set__:
            return None
    if function in _LEAVING_TORCH:
        return function(_detached(first), *args[1:], **kwargs)
    if _writes_in_place(name) and isinstance(first, Tensor) and first.is_leaf and first.requires_grad:
        with torch.no_grad():  # Autograd allows an update of a weight in no other way.
            return function(*args, **kwargs)
    options = dict(kwargs)
    operands = [*args, *(options.pop(key) for key in ("input", "other", "mean", "std") if key in options)]
    if any(map(_is_computed, operands)) and (result := _with_surrogate(function, name, operands, options)) is not None:
        return result
    return function(*args, **kwargs)


class FloorDivisionAsDiv(TorchFunctionMode):
    """Computes `a // b` by `torch.div`, whose derivative is zero. Autograd has none at all for `floor_divide`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name not in _FLOOR_DIVISIONS | {"floor_divide_"}:
            return function(*args, **(kwargs or {}))
        divide = Tensor.div_ if _writes_in_place(name) else torch.div
        return divide(*args, **(kwargs or {}), rounding_mode="floor")


class StraightThrough(TorchFunctionMode):
    """Within this context, and on this thread alone, gradients stay enabled and pass through steps and `detach`.

    Enter it with gradients enabled, and leave it before the backward pass.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._C._set_grad_enabled:
            return function(True) if args[0] else None
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return _call(function, args, kwargs or {})
        return _call(function, args, kwargs or {})
