import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxpure.kernels.attention import attend, attend_cudnn, attend_fused
from jaxpure.models.blocks import Attention, Style
from jaxpure.models.tuning import kernels_in, tuned
from tests.hardware import use_gpu
from tests.kernels.test_kernels import loss
from tests.support import error

QKV = np.random.default_rng(0).standard_normal((2, 8, 2, 3, 5), np.float32)


def in_pytorch(qkv):
    q, k, v = qkv.permute(3, 0, 2, 1, 4)
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2)


@jax.jit
def passes(qkv, change):
    y, tangent = jax.jvp(attend_fused, (qkv,), (change,))
    return y, tangent, jax.vjp(attend_fused, qkv)[1](change[:, :, :, 0])[0]


@pytest.mark.parametrize("shape", [(2, 1, 1, 3, 1), (3, 49, 2, 3, 19), (1, 300, 1, 3, 64)], ids=str)
def test_the_kernel_and_both_derivatives_match_pytorch(shape):
    qkv, change = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    x, dx = torch.tensor(qkv).double(), torch.tensor(change).double()
    y, tangent = torch.autograd.functional.jvp(in_pytorch, x, dx)
    expected = (y, tangent, torch.autograd.functional.vjp(in_pytorch, x, dx[:, :, :, 0])[1])
    assert "dot_general" not in passes.lower(qkv, change).as_text()
    assert max(error(ours, theirs.numpy()) for ours, theirs in zip(passes(qkv, change), expected, strict=True)) < 5e-6


def test_large_logits_do_not_overflow_and_a_nan_stays_in_its_image():
    qkv = QKV * np.float32(30)
    assert error(attend_fused(qkv), in_pytorch(torch.tensor(qkv).double()).numpy()) < 1e-4
    qkv[1, 3, 0, 1, 0] = np.nan
    assert np.isfinite(attend_fused(qkv)).all((1, 2, 3)).tolist() == [True, False]


def test_no_bit_of_an_image_depends_on_the_batch():
    qkv, change = np.random.default_rng(0).standard_normal((2, 5, 200, 1, 3, 64), np.float32)
    for alone, together in zip(passes(qkv[3:4], change[3:4]), passes(qkv, change), strict=True):
        np.testing.assert_array_equal(alone, together[3:4])


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.grad(loss(f)))(np.stack([QKV, -QKV])),
        lambda f: jax.jvp(jax.grad(loss(f)), (QKV,), (QKV[::-1],))[1],
        lambda f: jax.grad(lambda x: jnp.square(jax.grad(loss(f))(x)).sum())(QKV),
    ],
    ids=["vmap of gradient", "forward over reverse", "reverse over reverse"],
)
def test_the_kernel_transforms_as_the_plain_version_does(transform):
    assert error(*jax.jit(lambda: (transform(attend_fused), transform(attend)))()) < 1e-5


def test_the_plain_attention_takes_over_every_derivative(monkeypatch):
    """cuDNN is replaced by a callback, which like it has no forward-mode derivative."""

    def opaque(q, k, v, implementation):
        def in_torch(*heads):
            return (
                torch.nn.functional.scaled_dot_product_attention(
                    *(torch.tensor(np.asarray(h)).transpose(1, 2) for h in heads)
                )
                .transpose(1, 2)
                .numpy()
            )

        return jax.pure_callback(in_torch, q, q, k, v, vmap_method="sequential")

    monkeypatch.setattr(jax.nn, "dot_product_attention", opaque)
    x = jnp.asarray(QKV)
    for transform in (
        lambda f: f(x),
        lambda f: jax.vmap(f)(x[None]),
        lambda f: jax.jvp(f, (x,), (x,))[1],
        lambda f: jax.jvp(jax.grad(loss(f)), (x,), (x,))[1],
    ):
        assert error(*(jax.jit(functools.partial(transform, f))() for f in (attend_cudnn, attend))) < 1e-5


@pytest.mark.parametrize("capability", ["7.5", "8.0", "9.0", "10.0"])
def test_cudnn_gets_the_heads_that_jax_accepts_for_it_and_no_others(capability, monkeypatch):
    use_gpu(monkeypatch, capability)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(capability) >= float(least))
    for width, heads in ((32, 8), (96, 8), (128, 1), (256, 1), (512, 1), (512, 8)):
        q = jax.ShapeDtypeStruct((1, 64, heads, width // heads), jnp.bfloat16)
        try:
            cudnn.check_is_flash_attention(q, q, q, cudnn.AttentionLayout.BTNH.value, 91000, False, False)
            expected = ["cudnn-attention"] if float(capability) >= 8 else []
        except NotImplementedError:
            expected = []
        layer = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), Attention(width, Style(), None, heads))
        assert kernels_in(tuned(layer, "float16", ["cudnn-attention"])) == expected, (width, heads)
