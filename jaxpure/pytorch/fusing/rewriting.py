"""Replacing the calls that the CPU kernel can compute with the operators in operators.py."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxpure.pytorch.calls import Call
from jaxpure.pytorch.fusing import attention
from jaxpure.pytorch.fusing.graph import Graph, Shape
from jaxpure.pytorch.operators.table import RANDOM

_ACTIVATIONS = {"gelu.default": "gelu", "relu.default": "relu", "silu.default": "silu"}


def _linear(graph: Graph, call: Call) -> list[Call] | None:
    """A linear layer over tokens applies the activation before it as it reads them."""
    (x, weight, bias), shape = call.arguments, call.results[0].shape
    has_usual_weights = len(graph.shape(weight)) == 2 and (bias is None or graph.shape(bias) == shape[-1:])
    if not has_usual_weights or math.prod(shape[:-1]) == 1 or not graph.size(x):
        return None
    before, activation = graph.maker(x), "none"
    if before and before.operator in _ACTIVATIONS and before.options.get("approximate", "none") == "none":
        x, activation = before.arguments[0], _ACTIVATIONS[before.operator]
    return [Call("fused.linear", [x, activation, weight, bias, shape], {}, call.results)]


def _convolution(graph: Graph, call: Call) -> list[Call] | None:
    x, weight, bias, *settings, transposed, _, groups = call.arguments
    if transposed or len(graph.shape(x)) != 4:
        return None
    stride, padding, dilation = (np.broadcast_to(setting, 2).tolist() for setting in settings)
    (_, channels, *sides), (channels_out, _, *taps) = graph.shape(x), graph.shape(weight)
    if groups == channels == channels_out > 1:
        return [Call("fused.depthwise", [x, weight, bias, stride, padding, dilation], {}, call.results)]
    tiles = stride == taps != [1, 1] and (padding, dilation) == ([0, 0], [1, 1]) and not np.mod(sides, taps).any()
    return [Call("fused.patches", [x, weight, bias], {}, call.results)] if tiles and groups == 1 else None


def _layer_norm(graph: Graph, call: Call) -> list[Call] | None:
    x, shape, *rest = call.arguments
    is_over_tokens = len(shape) == 1 < len(graph.shape(x))
    return [Call("fused.layer_norm", [x, *rest], {}, call.results)] if is_over_tokens else None


_RULES: dict[str, Callable[[Graph, Call], list[Call] | None]] = {
    "linear.default": _linear,
    "convolution.default": _convolution,
    "native_layer_norm.default": _layer_norm,
    "scaled_dot_product_attention.default": attention.as_operator,
    "bmm.default": attention.written_out,
}


def _replacement(graph: Graph, call: Call) -> list[Call] | None:
    if call.operator not in _RULES or list(call.results) != [0]:
        return None
    result = call.results[0]
    return _RULES[call.operator](graph, call) if result.dtype == np.float32 and all(result.shape) else None


def _without_unread(calls: Sequence[Call], output: str) -> list[Call]:
    """Drop calls whose results are unread. Random calls stay, since later ones find their noise by their position."""
    read, kept = {output}, []
    for call in reversed(calls):
        if call.operator in RANDOM or any(result.name in read for result in call.results.values()):
            read |= call.operands
            kept.append(call)
    return kept[::-1]


def fused(calls: Sequence[Call], given: Mapping[str, Shape], output: str) -> list[Call]:
    """Calls that compute the same `output` from the `given` tensors, with fused operators where these apply."""
    graph = Graph(calls, given)
    return _without_unread([new for call in calls for new in _replacement(graph, call) or [call]], output)
