"""A module's weights as the leaves of a pytree."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from torch import Tensor, nn

from jaxpure.models.layers import Conv, Linear
from jaxpure.pytorch.values import Value, Weight, kernel_axes


def _kept(tensor: Tensor) -> Linear | nnx.Variable:
    array = tensor.detach().numpy()
    if not isinstance(tensor, nn.Parameter):
        return nnx.Variable(jnp.array(array))
    if array.ndim < 2:
        return nnx.Param(jnp.array(array))
    cout, cin, *sides = array.shape
    # A depthwise kernel has one input channel, and would gain nothing from being packed.
    is_square = len(sides) == 2 and sides[0] == sides[1] and cin > 1
    layer = Conv(cin, cout, None, size=sides[0], bias=False) if is_square else Linear((*sides, cin, cout), None, False)
    layer.kernel.set_value(jnp.array(array.transpose(kernel_axes(array.ndim))))
    return layer


class Weights(nnx.Module):
    """A module's float tensors, by their names there. Matrices and kernels are in layers of ours."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = nnx.data({name: _kept(tensor) for name, tensor in tensors.items()})

    def values(self, precision: str) -> dict[str, Value]:
        """As a program reads them."""
        return {
            name: Weight(kept, precision) if isinstance(kept, Linear) else kept.get_value()
            for name, kept in self.tensors.items()
        }
