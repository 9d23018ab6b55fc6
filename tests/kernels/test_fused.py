"""The fused operation on the CPU kernel: against PyTorch in float64, and against the plain version under transforms."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from jaxpure.kernels.fused import fused_convolve
from jaxpure.kernels.normalization import Normalized
from jaxpure.kernels.plain_fused import Filter, Operands
from jaxpure.kernels.slope import through_activation
from tests.support import error


def case(shape, cout, size=3, activation="silu", *, bare=False, **form):
    random, (n, h, w, cin) = np.random.default_rng(0), shape

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    kernel = draw(size, size, cin, cout) / np.float32(size * cin**0.5)
    weights = Filter(kernel, None if bare else 1 + draw(cout) / 4, fast_path="fused-cpu", **form)
    if bare:
        return Operands(Normalized(draw(*shape), activation=activation)), weights
    residual = draw(n, h, w, cout) if weights.stride == 1 else None
    return Operands(Normalized(draw(*shape), draw(n, cin), draw(1, cin), activation), draw(n, cout), residual), weights


def on_the_plain_path(weights):
    return dataclasses.replace(weights, fast_path=None)


def in_pytorch(operands, weights):
    x, bias, residual = operands
    u = x.x if x.gain is None else x.x * x.gain[:, None, None] + x.shift[:, None, None]
    u = (u if x.activation == "none" else getattr(functional, x.activation)(u)).permute(0, 3, 1, 2)
    u = functional.pad(u, 2 * (weights.padding or 2 * (len(weights.kernel) // 2,)))
    y = torch.conv2d(u, torch.tensor(weights.kernel).double().permute(3, 2, 0, 1), stride=weights.stride)
    y = y.permute(0, 2, 3, 1) * (1 if weights.gain is None else torch.tensor(weights.gain))
    y = (y + (0 if bias is None else bias[:, None, None]) + (0 if residual is None else residual)) * weights.scale
    y = y.relu() if weights.relu else y
    return y, torch.stack([y.sum((1, 2)), y.square().sum((1, 2))], 1)


@jax.jit
def pulled(operands, weights, cotangents):
    results, pull = jax.vjp(lambda operands: tuple(fused_convolve(operands, weights)), operands)
    return results, pull(cotangents)[0]


CASES = {
    "a residual block's": ((3, 8, 12, 32), 48, {"scale": 0.7}),
    "odd sides and channels": ((2, 7, 5, 5), 19, {}),
    "one pixel": ((1, 1, 1, 3), 1, {}),
    "wider than a strip": ((1, 5, 70, 3), 3, {"activation": "relu"}),
    "split by channels": ((1, 4, 4, 130), 200, {}),
    "packed once for several blocks": ((3, 24, 24, 70), 35, {}),
    "1x1": ((2, 9, 7, 21), 40, {"size": 1, "activation": "none"}),
    "GELU before a 1x1": ((1, 1, 70, 21), 40, {"size": 1, "activation": "gelu"}),
    "ReLU after": ((2, 8, 8, 16), 16, {"activation": "none", "relu": True}),
    "bare": ((2, 6, 6, 4), 8, {"activation": "none", "bare": True}),
    "activation alone": ((2, 6, 6, 4), 8, {"bare": True}),
    "stride 2": ((2, 7, 8, 6), 9, {"stride": 2}),
    "stride 2, padded at the end": ((2, 7, 8, 6), 9, {"stride": 2, "padding": (0, 1)}),
}


@pytest.mark.parametrize(("shape", "cout", "options"), CASES.values(), ids=CASES)
def test_values_sums_and_gradients_match_pytorch(shape, cout, options):
    operands, weights = case(shape, cout, **options)
    leaves = jax.tree.map(lambda a: torch.tensor(a, dtype=torch.float64, requires_grad=True), operands)
    expected = in_pytorch(leaves, weights)
    cotangents = tuple(np.random.default_rng(1).standard_normal(tuple(y.shape), np.float32) for y in expected)
    torch.autograd.backward(expected, [torch.tensor(c).double() for c in cotangents])
    theirs = [y.detach().numpy() for y in expected] + [leaf.grad.numpy() for leaf in jax.tree.leaves(leaves)]
    program = pulled.lower(operands, weights, cotangents).as_text()
    assert "jaxpure_forward" in program and "jaxpure_backward" in program and "stablehlo.convolution" not in program
    for version in (weights, on_the_plain_path(weights)):
        ours = jax.tree.leaves(pulled(operands, version, cotangents))
        assert [a.shape for a in ours] == [a.shape for a in theirs]
        assert max(map(error, ours, theirs)) < 5e-6


OPERANDS, WEIGHTS = case((4, 6, 7, 5), 7, scale=0.7)
X = OPERANDS.input.x


def layer(weights, x, kernel=WEIGHTS.kernel, gain=WEIGHTS.gain):
    """Every operand moves with x, and both results count."""
    normalized = Normalized(x, 1 + x.mean((1, 2)), x[:, 0, 0], "silu")
    operands = Operands(normalized, x[:, 1, :, 0], jnp.tile(x[..., :1], 7))
    y, sums = fused_convolve(operands, dataclasses.replace(weights, kernel=kernel, gain=gain))
    return y + sums.sum(1)[:, None, None] / 42


def loss(f):
    return lambda *arguments: jnp.sin(f(*arguments) / 8).sum()


def transposed_twice(f):
    y, pull = jax.vjp(f, X)
    return jax.linear_transpose(pull, y)((X[::-1],))[0]


TRANSFORMS = {
    "forward": lambda f: jax.jvp(f, (X,), (X[::-1],))[1],
    "reverse in a checkpointed scan": lambda f: jax.grad(
        lambda x: jnp.sin(jax.lax.scan(jax.checkpoint(lambda x, _: (f(x)[..., :5] / 4, None)), x, length=2)[0]).sum()
    )(X),
    "kernel": lambda f: jax.grad(loss(f), 1)(X, WEIGHTS.kernel),
    "gain": lambda f: jax.grad(loss(f), 2)(X, WEIGHTS.kernel, WEIGHTS.gain),
    "forward over forward": lambda f: jax.jvp(lambda x: jax.jvp(f, (x,), (x * x,))[1], (X,), (X[::-1],))[1],
    "forward over reverse": lambda f: jax.jvp(jax.grad(loss(f)), (X,), (X[::-1],))[1],
    "reverse over reverse": lambda f: jax.grad(lambda x: jnp.square(jax.grad(loss(f))(x)).sum())(X),
    "kernel over reverse": lambda f: jax.grad(lambda k: jnp.square(jax.grad(loss(f))(X, k)).sum())(WEIGHTS.kernel),
    "transposed twice": transposed_twice,
    "vmap": lambda f: jax.vmap(f, 1)(X.reshape(2, 2, *X.shape[1:])),
    "vmap of gradient": lambda f: jax.vmap(jax.grad(loss(f)))(X.reshape(2, 2, *X.shape[1:])),
    "vmap of cotangents alone": lambda f: jax.vmap(jax.vjp(f, X)[1])(jnp.stack([f(X), f(-X)]))[0],
    "vmap of weights": lambda f: jax.vmap(f, (None, 0))(X, np.stack([WEIGHTS.kernel, -WEIGHTS.kernel])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_kernel_transforms_as_the_plain_version_does(transform):
    fast, plain = (functools.partial(layer, weights) for weights in (WEIGHTS, on_the_plain_path(WEIGHTS)))
    assert error(*jax.jit(lambda: (transform(fast), transform(plain)))()) < 1e-5


@pytest.mark.parametrize(("platform", "fused"), [("cpu", True), ("cuda", False), ("tpu", False)])
@pytest.mark.parametrize(
    "transform", ["reverse in a checkpointed scan", "reverse over reverse", "forward over reverse"]
)
def test_other_platforms_take_the_plain_version(platform, fused, transform):
    traced = jax.jit(lambda: TRANSFORMS[transform](functools.partial(layer, WEIGHTS))).trace()
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("custom_call @jaxpure" in program, "stablehlo.convolution" in program) == (fused, not fused)


def test_the_way_back_through_silu_and_its_own_gradient_match_pytorch():
    """131 channels are more than one task takes."""
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 2, 131), (2, 131), (2, 131), (2, 3, 2, 131)]
    operands, weights = ([2 * rng.standard_normal(shape, np.float32) for shape in shapes] for _ in range(2))

    def ours(x, gain, shift, cotangent):
        found = through_activation(Normalized(x, gain, shift, "silu"), cotangent)
        return sum((part * weight).sum() for part, weight in zip(jax.tree.leaves(found), weights, strict=False))

    x, gain, shift, cotangent = tensors = [
        torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in operands
    ]
    values = torch.nn.functional.silu(x * gain[:, None, None] + shift[:, None, None])
    found = torch.autograd.grad(values, tensors[:3], cotangent, create_graph=True)
    total = sum((part * torch.tensor(weight)).sum() for part, weight in zip(found, weights, strict=False))
    value, gradients = jax.jit(jax.value_and_grad(ours, (0, 1, 2, 3)))(*operands)
    assert float(value) == pytest.approx(total.item(), rel=1e-4)
    for gradient, expected in zip(gradients, torch.autograd.grad(total, tensors), strict=True):
        assert error(gradient, expected.numpy()) < 1e-5


@pytest.mark.parametrize("size", [3, 1])
def test_no_bit_of_an_image_depends_on_the_batch(size):
    """Alone, an image is divided among the threads by its channels, and its weights are never packed."""
    operands, weights = case((37, 8, 8, 128), 128, size)
    operands = jax.tree.map(lambda a: np.broadcast_to(a, (37, *a.shape[1:])), operands)
    cotangents = (operands.residual, np.zeros((37, 2, 128), np.float32))
    together = pulled(operands, weights, cotangents)
    for row in (0, 20, 36):
        pick = functools.partial(jax.tree.map, lambda a, row=row: a[row : row + 1])
        alone = pulled(pick(operands), weights, pick(cotangents))
        for ours, expected in zip(*(jax.tree.leaves((y, to.input)) for y, to in (alone, pick(together))), strict=True):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("activation", ["silu", "relu", "gelu"])
def test_what_is_not_finite_stays_so_and_in_its_own_image(activation):
    operands, weights = case((3, 4, 4, 2), 2, activation=activation, bare=True, relu=True)
    operands.input.x[0, 1, 1, 0], operands.input.x[2, 2, 2, 1] = np.nan, np.inf
    assert np.isfinite(fused_convolve(operands, weights).values).all((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize(("activation", "near_zero"), [("silu", 1e-30), ("gelu", 5e-7)])
def test_an_activation_and_its_slope_hold_over_the_whole_range(activation, near_zero):
    x = np.concatenate([np.linspace(-30, 30, 4001), [-1e38, -1e4, -88.6, 88.6, 1e4, 1e18]]).astype(np.float32)
    one = np.ones((1, 1, 1, 1), np.float32)
    weights, images = Filter(one, fast_path="fused-cpu"), x.reshape(1, 1, -1, 1)
    cotangents = (np.ones_like(images), np.zeros((1, 2, 1), np.float32))
    (y, _), to = pulled(Operands(Normalized(images, activation=activation)), weights, cotangents)
    leaf = torch.tensor(x).double().requires_grad_()
    values = getattr(functional, activation)(leaf)
    np.testing.assert_allclose(y.ravel(), values.detach(), rtol=1e-6, atol=near_zero)
    np.testing.assert_allclose(to.input.x.ravel(), torch.autograd.grad(values.sum(), leaf)[0], atol=2e-6)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        fused_convolve(OPERANDS._replace(bias=np.zeros((4, 6), np.float32)), WEIGHTS).values.block_until_ready()
    with pytest.raises(TypeError, match="5 input channels, not 4"):
        fused_convolve(Operands(Normalized(X[..., :4])), WEIGHTS)
