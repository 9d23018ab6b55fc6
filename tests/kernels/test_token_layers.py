"""Layer norms, depthwise convolutions and attention with a bias on the CPU kernel, against PyTorch in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxpure.kernels.depthwise import Depthwise, convolve_depthwise
from jaxpure.kernels.general_convolution import Geometry
from jaxpure.kernels.layer_norm import Affine, layer_norm
from jaxpure.kernels.token_attention import Scoring, attend_tokens
from tests.support import error


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def wide(array):
    return None if array is None else torch.as_tensor(array).double()


def norm_in_pytorch(x, weights):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (x.var(-1, False, True) + weights.epsilon).sqrt() * wide(weights.scale) + wide(weights.bias)


def depthwise_in_pytorch(x, weights):
    stride, (down, across), _, dilation = weights.geometry
    x, kernel = functional.pad(x.movedim(3, 1), (*across, *down)), wide(weights.kernel).permute(3, 2, 0, 1)
    return torch.conv2d(x, kernel, wide(weights.bias), stride, 0, dilation, len(kernel)).movedim(1, 3)


def attention_in_pytorch(qkv, scoring):
    q, k, v = qkv.permute(2, 0, 3, 1, 4).flatten(1, 2)
    mask = None if scoring.bias is None else wide(scoring.bias).repeat(len(q) // len(scoring.bias), 1, 1)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel has no second derivative, which `jvp` takes.
        heads = functional.scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)
    return heads.unflatten(0, (len(qkv), -1)).transpose(1, 2)


def norm(*shape):
    return layer_norm, norm_in_pytorch, 3 + draw(*shape), Affine(draw(shape[-1]), draw(shape[-1], seed=1), 1e-2)


def depthwise(shape, taps, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), bias=True):
    geometry = Geometry(stride, padding, (1, 1), dilation)
    weights = Depthwise(draw(*taps, 1, shape[3]), draw(shape[3]) if bias else None, geometry)
    return convolve_depthwise, depthwise_in_pytorch, draw(*shape), weights


def attention(shape, biases):
    """The bias hides a third of the keys, and all of them from one query."""
    bias = draw(biases, shape[1], shape[1])
    bias[:, :, ::3] = bias[:, 1] = -np.inf
    return attend_tokens, attention_in_pytorch, draw(*shape), Scoring(bias if biases else None, 0.3)


CASES = {
    "norm": norm(2, 70, 37),
    "norm of one whole vector": norm(2, 1, 16),
    "7x7 in two bands and groups": depthwise((2, 19, 9, 101), (7, 7), padding=((3, 3), (3, 3))),
    "strided, with a row unread": depthwise((2, 8, 7, 5), (3, 2), (2, 3), ((0, 0), (1, 2)), bias=False),
    "dilated, with more padding than reach": depthwise((2, 5, 6, 16), (2, 3), (1, 1), ((4, 0), (2, 2)), (3, 2)),
    "attention in windows": attention((4, 49, 3, 3, 19), 6),
    "attention without a bias": attention((2, 17, 3, 2, 32), 0),
}
SMALL = {"norm": norm(2, 3, 5), "depthwise": depthwise((2, 4, 4, 3), (2, 2)), "bias": attention((2, 4, 3, 2, 3), 2)}


@functools.partial(jax.jit, static_argnums=0)
def passes(function, x, change, weights):
    y, tangent = jax.jvp(lambda x: function(x, weights), (x,), (change,))
    return y, tangent, jax.vjp(lambda x: function(x, weights), x)[1](jnp.cos(y))[0]


@pytest.mark.parametrize(("function", "in_pytorch", "x", "weights"), CASES.values(), ids=CASES)
def test_values_and_both_derivatives_match_pytorch_whatever_the_batch(function, in_pytorch, x, weights):
    change, theirs = draw(*x.shape, seed=1), lambda x: in_pytorch(x, weights)
    y, tangent = torch.autograd.functional.jvp(theirs, wide(x), wide(change))
    ours = passes(function, x, change, weights)
    expected = (y, tangent, torch.autograd.functional.vjp(theirs, wide(x), wide(np.cos(ours[0])))[1])
    assert passes.lower(function, x, change, weights).as_text().count("custom_call @jaxpure") >= 3
    assert max(error(own, other.numpy()) for own, other in zip(ours, expected, strict=True)) < 5e-6
    half = len(x) // 2
    for alone, together in zip(passes(function, x[half:], change[half:], weights), ours, strict=True):
        np.testing.assert_array_equal(alone, together[half:])


@pytest.mark.parametrize(("function", "in_pytorch", "x", "weights"), SMALL.values(), ids=SMALL)
def test_weight_gradients_and_second_derivatives_match_pytorch(function, in_pytorch, x, weights):
    def loss(x, weights):
        return jnp.square(jax.grad(lambda x: jnp.sin(function(x, weights)).sum())(x)).sum()

    leaves = jax.tree.map(lambda array: wide(array).requires_grad_(), (x, weights))
    (gradient,) = torch.autograd.grad(in_pytorch(*leaves).sin().sum(), leaves[0], create_graph=True)
    expected = torch.autograd.grad(gradient.square().sum(), jax.tree.leaves(leaves))
    ours = jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(x, weights))
    assert max(error(own, other.numpy()) for own, other in zip(ours, expected, strict=True)) < 2e-5


def test_a_constant_row_is_normalised_to_the_bias_exactly():
    weights = Affine(draw(37), draw(37, seed=1), 1e-12)
    np.testing.assert_array_equal(layer_norm(np.full((1, 37), 0.1, np.float32), weights)[0], weights.bias)


def test_a_nan_is_not_hidden_by_a_mask():
    function, _, qkv, scoring = attention((2, 4, 3, 1, 3), 1)
    qkv[1, :, 0] = np.nan
    for each in (scoring, dataclasses.replace(scoring, bias=None)):
        assert np.isnan(function(qkv, each)).all((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize(("function", "_", "x", "weights"), SMALL.values(), ids=SMALL)
def test_weights_of_another_size_are_refused(function, _, x, weights):
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        function(x, jax.tree.map(lambda array: array[..., 1:], weights)).block_until_ready()
