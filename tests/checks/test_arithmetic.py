"""The count of matrix arithmetic, against XLA's own count and against counts by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpure.checks.arithmetic import matrix_flops
from jaxpure.kernels.attention import attend, attend_fused
from jaxpure.kernels.fused import fused_convolve
from jaxpure.kernels.winograd import winograd_convolve
from tests.kernels.test_fused import case

MATRIX = np.zeros((5, 5), np.float32)
PRODUCT = 2 * 5**3


def flops(function, *arguments):
    return matrix_flops(jax.jit(function).lower(*arguments))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: jnp.einsum("bik,bkj->bij", a, b), [(2, 3, 5), (2, 5, 7)]),
        (lambda x, kernel: jax.lax.conv(x, kernel, (2, 2), "VALID"), [(2, 3, 9, 9), (7, 3, 3, 3)]),
    ],
)
def test_a_plain_product_counts_as_xla_counts_it(function, shapes):
    lowered = jax.jit(function).lower(*(np.zeros(shape, np.float32) for shape in shapes))
    assert matrix_flops(lowered) == lowered.cost_analysis()["flops"]


def test_each_turn_of_a_scan_counts_and_so_does_what_a_gradient_computes_again():
    def chain(x, recompute):
        def step(x, _):
            return jnp.tanh(x @ MATRIX), None

        return jax.lax.scan(jax.checkpoint(step) if recompute else step, x, length=7)[0].sum()

    assert flops(lambda x: chain(x, False), MATRIX) == 7 * PRODUCT
    assert flops(jax.grad(lambda x: chain(x, False)), MATRIX) == 2 * 7 * PRODUCT
    assert flops(jax.grad(lambda x: chain(x, True)), MATRIX) == 3 * 7 * PRODUCT


def test_hidden_products_give_no_count():
    assert math.isnan(flops(lambda x: jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ x, x), MATRIX))
    assert math.isnan(flops(lambda x: jax.pure_callback(np.square, x, x), MATRIX))


def test_the_kernel_multiplies_as_winograd_in_xla_does_and_its_padding_counts():
    operands, weights = case((2, 16, 16, 64), 64, bare=True)
    kernel_transform = 2 * 36 * 9 * 64 * 64
    in_xla = flops(winograd_convolve, operands.input.x, weights.kernel) - kernel_transform
    assert flops(fused_convolve, operands, weights) == in_xla == 2 * (2 * 16 * 16) * 9 * 64 * 64 / 4
    # Five pixels take two tiles of four, 3 channels one panel of 16, and 17 channels two.
    assert flops(fused_convolve, *case((1, 5, 5, 3), 17, bare=True)) == 2 * (2 * 2) * 36 * 16 * 32


def test_the_kernels_attention_counts_as_the_plain_one_does():
    qkv = np.zeros((2, 32, 3, 3, 16), np.float32)
    assert flops(attend_fused, qkv) == flops(attend, qkv) == 2 * 2 * (2 * 3) * 32 * 32 * 16
    ours, plain = (flops(jax.grad(lambda qkv, f=f: f(qkv).sum()), qkv) for f in (attend_fused, attend))
    assert ours == plain
