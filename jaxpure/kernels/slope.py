"""The backward pass through an activation, as an operation that can itself be differentiated quickly."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxpure.kernels.cpu.library import call
from jaxpure.kernels.normalization import Normalized
from jaxpure.kernels.platforms import Passes, per_platform, plain_passes
from jaxpure.protocols import Images

_Operands = tuple[Normalized, Images]
"""The activation's input, and the cotangent of its values."""


def _plain(operands: _Operands, _: None) -> Normalized:
    return jax.vjp(lambda normalized: normalized.values, operands[0])[1](operands[1])[0]


def _on_the_cpu(operands: _Operands, of_result: Normalized | None) -> _Operands:
    (primal, cotangent), shape = operands, operands[1].shape
    second = (None,) * 3 if of_result is None else (of_result.x, of_result.gain, of_result.shift)
    shapes = [shape, (0,) if of_result is None else shape, (shape[0], 2, shape[3])]
    to_x, to_cotangent, sums = call("jaxpure_slope", shapes, primal.x, primal.gain, primal.shift, cotangent, *second)
    return Normalized(to_x, sums[:, 1], sums[:, 0], primal.activation), to_cotangent


def _result(operands: Any, _: None) -> Any:
    return operands[0]


_PLAIN = plain_passes(_plain)
_CPU = Passes(
    lambda operands, _: _on_the_cpu(operands, None)[0], _PLAIN.tangent, lambda images, _: _on_the_cpu(*images)
)
_passes = per_platform("slope", _PLAIN, {"cpu": _CPU}, _result, _result)


@jax.custom_jvp
def _through_silu(operands: _Operands) -> Normalized:
    return _passes.forward(operands, None)


_through_silu.defjvp(lambda primals, tangents: (_through_silu(*primals), _passes.tangent((*primals, *tangents), None)))


def through_activation(primal: Normalized, cotangent: Images) -> Normalized:
    """The cotangents of x, gain and shift, from that of `primal.values`. All have a row for each image.

    The CPU's kernel supports the form that score networks have: SiLU after a normalisation, in float32.
    """
    takes_kernel = primal.activation == "silu" and primal.gain is not None and cotangent.dtype == jnp.float32
    return _through_silu((primal, cotangent)) if takes_kernel else _plain((primal, cotangent), None)
