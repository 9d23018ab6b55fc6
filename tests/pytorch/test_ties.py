"""Modules that round or break ties, on 8-bit, flat and saturated images: PyTorch's result, or a refusal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jaxpure
from tests.pytorch.modules import Of, arrays, nchw, shaken

BYTES = np.random.default_rng(0).permutation(np.arange(768) % 256).astype(np.uint8).reshape(4, 8, 8, 3)
X, KEYS = BYTES / np.float32(255), jaxpure.image_keys(0, range(4))


def rounded_in_many_ways(_, x):
    grey = x.mean(1, keepdim=True).expand_as(x)
    ways = [
        (x * 255).floor() / 255,
        (x * 255).to(torch.uint8) / 255,
        (x * 15).round() / 15,
        (((x - 0.45) / 0.22 * 0.22 + 0.45) * 255).floor(),
        ((2 * x - 1 + 1) / 2 * 255).ceil(),
        ((x * 255 + 0.5).clamp(0, 255).byte() / 255 * 255).int(),
        x.div(1 / 255, rounding_mode="trunc"),
        x - x % (1 / 15),
        (x.bfloat16().float() * 255).floor(),
        (grey * 255).floor(),
    ]
    return torch.cat([way.float().flatten(1) for way in ways], 1)


def test_rounding_gives_pytorchs_bits_alone_and_inside_a_larger_program():
    logits = jaxpure.load_classifier(Of(rounded_in_many_ways))
    np.testing.assert_array_equal(logits(X), arrays(rounded_in_many_ways(None, nchw(X))))
    np.testing.assert_array_equal(jax.jit(lambda levels: logits(levels))(BYTES), logits(X))

    @jax.jit
    def among_other_arithmetic(levels):
        return jax.lax.map(lambda levels: logits(levels * np.float32(1 / 255)) * 255, levels)

    expected = rounded_in_many_ways(None, nchw(BYTES * np.float32(1 / 255))) * 255
    np.testing.assert_array_equal(among_other_arithmetic(jnp.float32(BYTES)[None])[0], arrays(expected))


class SaturatingBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (context.save_for_backward(x), 1 * x)[1])
    backward = staticmethod(lambda context, cotangent: cotangent * (context.saved_tensors[0] > 0))


def median_by_topk(_, x):
    return F.unfold(x, 3, padding=1).unflatten(1, (3, 9)).topk(5, 2)[0][:, :, -1].reshape(x.shape)


def box_blur_to_bytes(_, x):
    return (255 * F.avg_pool2d(F.pad(x, (1,) * 4, "reflect"), 3, 1)).floor() / 255


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (median_by_topk, "gradients, .* on an? .*image.*topk"),
        (box_blur_to_bytes, "outputs, .* on an .*image.*after a blur"),
        pytest.param(lambda _, x: SaturatingBackward.apply(x), "gradients, .* on a black", marks=pytest.mark.slow),
        pytest.param(
            lambda _, x: F.binary_cross_entropy(x, 0 * x.detach(), reduction="none"), "by inf", marks=pytest.mark.slow
        ),
    ],
)
def test_what_agrees_only_on_noise_is_refused(function, message):
    with pytest.raises(jaxpure.InputError, match=f"(?s){message}.*--in-torch"):
        jaxpure.load_purifier(Of(function))(KEYS, X)
    ours = jaxpure.load_purifier(Of(function), in_torch=True)(KEYS, X)
    np.testing.assert_allclose(ours, arrays(function(None, nchw(X))), rtol=1e-6)


def pooled_after_a_convolution():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1))


def normalised_after_a_convolution():
    convolutions = [nn.Conv2d(cin, 16, 3, padding=1, padding_mode="reflect") for cin in (3, 16)]
    return nn.Sequential(convolutions[0], nn.InstanceNorm2d(16), nn.ReLU(), convolutions[1], nn.InstanceNorm2d(16))


def stretched():
    return Of(lambda _, x: (x - x.amin((2, 3), True)) / (x.amax((2, 3), True) - x.amin((2, 3), True)))


def standardised():
    return Of(lambda _, x: (x + 0.3 - (x + 0.3).mean((2, 3), True)) / ((x + 0.3).std((2, 3), keepdim=True) + 1e-8))


@pytest.mark.parametrize(
    "make",
    [
        pooled_after_a_convolution,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (normalised_after_a_convolution, stretched, standardised)
        ),
    ],
)
def test_what_only_rounding_decides_on_a_flat_image_is_no_reason_to_refuse(make):
    torch.manual_seed(0)
    module, x = shaken(nn.Sequential(make(), nn.Flatten())).eval(), X.reshape(1, 16, 16, 3)
    np.testing.assert_allclose(jaxpure.load_classifier(module)(x), arrays(module(nchw(x))), atol=1e-4)


@pytest.mark.slow
def test_an_index_that_only_a_white_pixel_takes_out_of_range_is_not_clipped():
    with pytest.raises(jaxpure.InputError, match="fails in PyTorch on an image with flat and saturated parts"):
        jaxpure.load_purifier(Of(lambda _, x: torch.linspace(0, 1, 16)[(16 * x).long()]))(KEYS, X)
