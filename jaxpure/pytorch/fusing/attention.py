"""Finding self-attention, as PyTorch's own operator or written out as two products around a softmax."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxpure.pytorch.calls import Call, Named, Result
from jaxpure.pytorch.fusing.graph import Graph, Shape, constant_factor

_MOST_STEPS = 4
"""The most scalings and sums allowed between the first product and the softmax. Swin adds a bias and a mask."""


class _Logits(NamedTuple):
    """query keyᵀ · scale + terms. Each term comes with the shape to which it is broadcast."""

    query: Named
    key: Named
    key_is_transposed: bool
    scale: float
    terms: list[tuple[Named, Shape]]


def _logits(graph: Graph, tensor: object, steps: int = _MOST_STEPS) -> _Logits | None:
    call = graph.maker(tensor)
    if call is None or steps < 0:
        return None
    if call.operator == "bmm.default":
        return _Logits(call.arguments[0], call.arguments[1], True, 1.0, [])
    if factor := constant_factor(call):
        found = _logits(graph, call.arguments[0], steps - 1)
        return found._replace(scale=found.scale * factor) if found and not found.terms else None
    if call.operator == "add.Tensor" and call.options["alpha"] == 1:
        shape = call.results[0].shape
        for logits, term in (call.arguments, call.arguments[::-1]):
            found = _logits(graph, logits, steps - 1)
            if found and isinstance(term, Named) and graph.shape(logits) == shape:
                return found._replace(terms=[*found.terms, (term, shape)])
    return None


def _packed(graph: Graph, logits: _Logits, value: Named) -> tuple[Named, int, float] | None:
    """The one tensor that holds q, k and v as the kernel reads them, its number of heads, and a factor of q kᵀ."""
    q, k, v = origins = [graph.origin(part) for part in (logits.query, logits.key, value)]
    *_, positions, width = graph.shape(value)
    if not q.source == k.source == v.source or v.factor != 1 or graph.size(v.source) != 3 * v.places.size:
        return None
    heads, remainder = divmod(graph.shape(v.source)[-1], 3 * width)
    if remainder or v.places.size % (positions * heads * width):
        return None
    expected = np.arange(3 * v.places.size).reshape(-1, positions, 3, heads, width).transpose(2, 0, 3, 1, 4)
    origins[1] = k._replace(places=k.places.swapaxes(-1, -2)) if logits.key_is_transposed else k
    if all(np.array_equal(own.places.ravel(), part.ravel()) for own, part in zip(origins, expected, strict=True)):
        return v.source, heads, q.factor * k.factor
    return None


def _calls(graph: Graph, logits: _Logits, value: Named, heads: int, result: Result) -> list[Call]:
    """`heads` only says how to lay out q, k and v where they have to be copied together."""
    *batch, positions, width = result.shape
    calls, scale = [], logits.scale
    if packed := _packed(graph, logits, value):
        qkv, heads, factor = packed
        scale *= factor
    else:
        qkv, shape = Named(f"{result.name}.qkv"), (math.prod(batch) // heads, positions, 3, heads, width)
        parts = [logits.query, logits.key, value, logits.key_is_transposed, heads]
        calls.append(Call("fused.qkv", parts, {}, {0: dataclasses.replace(result, name=qkv.name, shape=shape)}))
    return [*calls, Call("fused.attention", [qkv, heads, scale, logits.terms, result.shape], {}, {0: result})]


def as_operator(graph: Graph, call: Call) -> list[Call] | None:
    """The fused calls for a `scaled_dot_product_attention`, if it is self-attention without dropout."""
    query, key, value, mask, dropout, is_causal = call.arguments
    shape, scale = graph.shape(query), call.options["scale"]
    if dropout or is_causal or len(shape) < 3 or not shape == graph.shape(key) == graph.shape(value):
        return None
    logits, calls = _Logits(query, key, False, shape[-1] ** -0.5 if scale is None else scale, []), []
    if mask is not None:
        bias = dataclasses.replace(call.results[0], name=f"{call.results[0].name}.bias", shape=graph.shape(mask))
        logits.terms.append((Named(bias.name), (*shape[:-1], shape[-2])))
        calls.append(Call("fused.bias", [mask], {}, {0: bias}))
    return calls + _calls(graph, logits, value, shape[-3], call.results[0])


def written_out(graph: Graph, call: Call) -> list[Call] | None:
    """The fused calls for a `bmm`, if it is the second product of self-attention."""
    weights, value = call.arguments
    softmax, (batch, positions, width) = graph.maker(weights), graph.shape(value)
    if softmax is None or softmax.operator != "_softmax.default":
        return None
    shape, logits = softmax.results[0].shape, _logits(graph, softmax.arguments[0])
    if logits is None or shape[-2:] != (positions, positions) or softmax.arguments[1] not in (-1, len(shape) - 1):
        return None
    shapes = [graph.shape(each) for each in (weights, logits.query, logits.key)]
    if shapes != [(batch, positions, positions), (batch, positions, width), (batch, width, positions)]:
        return None
    return _calls(graph, logits, value, shape[-3] if len(shape) > 3 else 1, call.results[0])
