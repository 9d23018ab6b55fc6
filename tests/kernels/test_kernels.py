import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxpure.kernels.convolution import convolve
from jaxpure.kernels.normalization import Features, group_norm
from jaxpure.kernels.winograd import winograd_convolve
from tests.support import error, nhwc

random = np.random.default_rng(0)
KERNEL = random.standard_normal((3, 3, 5, 7), np.float32)
X = random.standard_normal((6, 8, 12, 5), np.float32)


def fast(x, kernel=KERNEL):
    return winograd_convolve(x, kernel)


def plain(x, kernel=KERNEL):
    return convolve(x, kernel)


@pytest.mark.parametrize("x", [X, X[:1], X[:, :7, :10]], ids=["tiled", "too small", "odd size"])
def test_winograd_matches_pytorch(x):
    expected = torch.conv2d(
        torch.tensor(x).permute(0, 3, 1, 2).double(), torch.tensor(KERNEL).permute(3, 2, 0, 1).double(), padding=1
    )
    assert error(fast(x), nhwc(expected.numpy())) < 5e-6


def loss(f):
    return lambda *arguments: jnp.sin(f(*arguments) / 8).sum()


TRANSFORMS = {
    "forward": lambda f: jax.jvp(f, (X,), (X[::-1],))[1],
    "reverse": lambda f: jax.grad(loss(f))(X),
    "kernel": lambda f: jax.grad(loss(f), 1)(X, KERNEL),
    "forward over reverse": lambda f: jax.jvp(jax.grad(loss(f)), (X,), (X[::-1],))[1],
    "reverse over reverse": lambda f: jax.grad(lambda x: jnp.square(jax.grad(loss(f))(x)).sum())(X),
    "vmap": lambda f: jax.vmap(f, 1)(X.reshape(3, 2, *X.shape[1:])),
    "vmap of gradient": lambda f: jax.vmap(jax.grad(loss(f)))(X.reshape(2, 3, *X.shape[1:])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_winograd_transforms_as_the_plain_convolution_does(transform):
    assert error(jax.jit(lambda: transform(fast))(), jax.jit(lambda: transform(plain))()) < 1e-5


@pytest.mark.parametrize(("stride", "padding"), [(1, (1, 1)), (2, (1, 1)), (2, (0, 1)), (3, (0, 0))])
@pytest.mark.parametrize("transform", ["reverse", "kernel", "reverse over reverse", "vmap of gradient"])
def test_the_convolutions_own_transpose_is_xlas(transform, stride, padding):
    def ours(x, kernel=KERNEL):
        return convolve(x, kernel, stride, padding)

    def xlas(x, kernel=KERNEL):
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, (padding,) * 2, None, None, ("NHWC", "HWIO", "NHWC")
        )

    assert error(*jax.jit(lambda: [TRANSFORMS[transform](f) for f in (ours, xlas)])()) < 1e-5


@pytest.mark.parametrize(("platform", "convolves"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_winograd_is_for_cpus_alone(platform, convolves):
    module = jax.export.export(jax.jit(fast), platforms=[platform])(X).mlir_module()
    assert ("stablehlo.convolution" in module) == convolves


def test_group_norm_matches_pytorch_and_keeps_wide_statistics():
    x, (scale, bias) = random.normal(3, 1, (2, 12, 16, 16)), random.standard_normal((2, 12))
    expected = nhwc(
        torch.nn.functional.silu(
            torch.group_norm(torch.tensor(x), 3, torch.tensor(scale), torch.tensor(bias), 1e-6)
        ).numpy()
    )
    for dtype, tolerance in (("float32", 1e-5), ("bfloat16", 2e-2)):
        y = group_norm(
            Features.of(jnp.asarray(nhwc(x), dtype)),
            jnp.asarray(scale)[None],
            jnp.asarray(bias)[None],
            groups=3,
            epsilon=1e-6,
            silu=True,
        ).values
        assert y.dtype == dtype
        assert error(y.astype("float32"), expected) < tolerance
