"""XLA's convolution, with PyTorch's padding and without silent loss of precision.

It is wrapped in a primitive, for the sake of its transpose. Autodiff marks the kernel's channel axes as swapped, and
inside a loop on a CPU XLA runs such a convolution without its matrix library, about ten times slower. There the
primitive swaps the kernel itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Padding = tuple[tuple[int, int], ...]


def exact(x: Array) -> lax.Precision:
    """The matrix precision that keeps float32 true: GPUs default to TF32 and TPUs to bfloat16."""
    return lax.Precision.HIGHEST if x.dtype.itemsize >= 4 else lax.Precision.DEFAULT


def _plain(x: Array, kernel: Array, *, stride: int, dilation: int, padding: Padding) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, (dilation,) * 2, None, layout, precision=exact(x)
    )


def _shape(x: Any, kernel: Any, *, stride: int, dilation: int, padding: Padding) -> Any:
    spans = [(side - 1) * dilation + 1 + sum(pad) for side, pad in zip(x.shape[1:3], padding, strict=True)]
    return x.update(shape=(x.shape[0], *((span - kernel.shape[0]) // stride + 1 for span in spans), kernel.shape[3]))


def _transpose(dy: Any, x: Any, kernel: Any, *, stride: int, dilation: int, padding: Padding) -> tuple[Any, Any]:
    dy = ad.instantiate_zeros(dy)
    if ad.is_undefined_primal(kernel):
        along_kernel = functools.partial(_plain, x, stride=stride, dilation=dilation, padding=padding)
        return None, jax.linear_transpose(along_kernel, kernel.aval)(dy)[0]
    size = kernel.shape[0]
    back = tuple(
        (size - 1 - low, (side - 1) * dilation - (out - 1) * stride + low)
        for side, out, (low, _) in zip(x.aval.shape[1:3], dy.shape[1:3], padding, strict=True)
    )

    def swapped(dy: Array, kernel: Array) -> Array:
        return _primitive.bind(dy, kernel[::-1, ::-1].swapaxes(2, 3), stride=dilation, dilation=stride, padding=back)

    def marked(dy: Array, kernel: Array) -> Array:
        along_x = functools.partial(_plain, kernel=kernel, stride=stride, dilation=dilation, padding=padding)
        return jax.linear_transpose(along_x, x.aval)(dy)[0]

    return lax.platform_dependent(dy, kernel, cpu=swapped, default=marked), None


def merging_batches(primitive: Primitive, plain: Callable[..., Array]) -> Callable[..., tuple[Array, int]]:
    """A `vmap` rule for a convolution: more images join the batch, and many kernels go to its plain version."""

    def rule(args: Sequence[Array], axes: Sequence[int | None], **options: Any) -> tuple[Array, int]:
        if axes[0] is None or any(axis is not None for axis in axes[1:]):
            return jax.vmap(functools.partial(plain, **options), tuple(axes))(*args), 0
        x = jnp.moveaxis(args[0], axes[0], 0)
        y = primitive.bind(x.reshape(-1, *x.shape[2:]), *args[1:], **options)
        return y.reshape(*x.shape[:2], *y.shape[1:]), 0

    return rule


_primitive = Primitive("convolution")
_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_shape)
ad.defjvp(
    _primitive,
    lambda dx, x, kernel, **options: _primitive.bind(dx, kernel, **options),
    lambda dkernel, x, kernel, **options: _plain(x, dkernel, **options),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = merging_batches(_primitive, _plain)
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))


def convolve(
    x: Float[Array, "batch h w cin"],
    kernel: Float[Array, "k k cin cout"],
    stride: int = 1,
    padding: tuple[int, int] | None = None,
) -> Float[Array, "batch h2 w2 cout"]:
    """Cross-correlate. The default pads k // 2 on every side, which at stride 2 is not XLA's "SAME"."""
    sides = padding or (kernel.shape[0] // 2, kernel.shape[0] // 2)
    return _primitive.bind(x, kernel, stride=stride, dilation=1, padding=(sides, sides))
