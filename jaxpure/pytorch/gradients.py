"""A module's own gradient, and refusing one that it does not have."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jaxtyping import Array
from torch import Tensor

from jaxpure.errors import InputError


def pull_back(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """The inputs' gradients, each None if autograd finds no path. They have a graph if the inputs are part of one."""
    has_graph = any(tensor.requires_grad for tensor in (*inputs, *cotangents))
    inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]

    def total() -> Tensor:
        pairs = zip(function(*inputs), cotangents, strict=True)
        return sum((output * cotangent.to(output)).sum() for output, cotangent in pairs)

    with torch.enable_grad():
        if not (product := total()).requires_grad:
            return [None] * len(inputs)
        try:
            return torch.autograd.grad(product, inputs, create_graph=has_graph, allow_unused=True)
        except RuntimeError as error:
            if has_graph or "use_reentrant" not in str(error):
                raise
        total().backward()  # All that a reentrant checkpoint allows. It computes the weights' gradients too.
        return [x.grad for x in inputs]


def without_derivative(x: Array, reason: Callable[[], str | None]) -> Array:
    """x itself. Differentiating through it asks for the `reason` not to, and is refused if there is one."""

    def tangent(change: Array, *_: Any) -> Array:
        if message := reason():
            raise InputError(message)
        return change

    guarded = jax.custom_jvp(lambda x: x)
    guarded.defjvps(tangent)
    return guarded(x)


def no_gradient(name: str) -> str:
    """What to say of a module whose output autograd does not connect with its input."""
    return f"{name} has no gradient in PyTorch: its output is detached from its input, or made under no_grad"
