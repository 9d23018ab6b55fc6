"""XLA's convolution, with PyTorch's padding and without silent loss of precision."""

from jax import lax
from jaxtyping import Array, Float


def exact(x: Array) -> lax.Precision | None:
    """The matrix precision that keeps float32 true: GPUs default to TF32 and TPUs to bfloat16."""
    return lax.Precision.HIGHEST if x.dtype.itemsize >= 4 else None


def convolve(
    x: Float[Array, "batch h w cin"],
    kernel: Float[Array, "k k cin cout"],
    stride: int = 1,
    padding: tuple[int, int] | None = None,
) -> Float[Array, "batch h2 w2 cout"]:
    """Cross-correlate. The default pads k // 2 on every side, which at stride 2 is not XLA's "SAME"."""
    sides = padding or (kernel.shape[0] // 2, kernel.shape[0] // 2)
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), (sides, sides), dimension_numbers=("NHWC", "HWIO", "NHWC"), precision=exact(x)
    )
