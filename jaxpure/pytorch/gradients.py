"""Computing a module's gradient with autograd, and the message for a module that does not have one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _StridedBatchNorm(TorchDispatchMode):
    """Keeps the backward pass of batch and instance norm off PyTorch's fast path on a CPU.

    For one image, that path can read a cotangent with its channels last as if they were first, and so gives a wrong
    gradient (PyTorch 2.13 and 2.14). A cotangent that is contiguous in no order takes the general path.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this setting, `torch.cond` fails in its backward pass."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.native_batch_norm_backward.default:
            args = (torch.stack([args[0]] * 2, -1)[..., 0], *args[1:])
        return function(*args, **(kwargs or {}))


def pull_back(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """The inputs' gradients, each None if autograd finds no path. They have a graph if the inputs are part of one."""
    has_graph = any(tensor.requires_grad for tensor in (*inputs, *cotangents))
    inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]

    def total() -> Tensor:
        pairs = zip(function(*inputs), cotangents, strict=True)
        return sum((output * cotangent.to(output)).sum() for output, cotangent in pairs)

    with torch.enable_grad(), _StridedBatchNorm() if len(inputs[0]) == 1 else contextlib.nullcontext():
        if not (product := total()).requires_grad:
            return [None] * len(inputs)
        try:
            return torch.autograd.grad(product, inputs, create_graph=has_graph, allow_unused=True)
        except RuntimeError as error:
            if has_graph or "use_reentrant" not in str(error):
                raise
        total().backward()  # All that a reentrant checkpoint allows. It computes the weights' gradients too.
        return [x.grad for x in inputs]


def no_gradient(name: str) -> str:
    """The message for a module whose output autograd does not connect with its input."""
    return (
        f"{name} does not have a gradient in PyTorch: its output is detached from its input, or is computed under "
        "no_grad"
    )
