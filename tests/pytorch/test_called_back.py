"""A module that stays in PyTorch."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jaxpure
from jaxpure.purifiers.cost import parameters
from tests import support
from tests.pytorch import modules
from tests.pytorch.modules import Of, arrays, errors, l2_error, nchw

X, KEYS = support.images(3), jaxpure.image_keys(0, [4, 5, 6])


def test_a_loop_of_a_hundred_steps_has_pytorchs_own_gradient():
    module = modules.Iterating()
    purify = jaxpure.load_purifier(module, in_torch=True)
    assert max(errors(jax.tree_util.Partial(purify, KEYS), module, X)) < 1e-6
    assert jax.tree.leaves(purify) == []
    assert parameters(purify) == 3 * 3 * 3 * 3 + 3


def test_each_image_is_run_alone_if_the_module_mixes_them(caplog):
    purify = jaxpure.load_purifier(Of(lambda _, x: x / x.max()), in_torch=True)
    np.testing.assert_allclose(purify(KEYS, X), X / X.max((1, 2, 3), keepdims=True), rtol=1e-6)
    assert "one image at a time" in caplog.text


NOISE = {
    "torch": lambda self: torch.rand(()),
    "numpy": lambda self: np.random.rand(),
    "python": lambda self: random.random(),
    "its torch generator": lambda self: torch.rand((), generator=self.of_torch),
    "its numpy generator": lambda self: self.of_numpy.random(),
}


@pytest.mark.parametrize("source", NOISE)
def test_the_backward_pass_sees_the_forward_passes_noise(source):
    module = Of(lambda self, x: x * NOISE[source](self), of_torch=torch.Generator(), of_numpy=np.random.default_rng())
    purify = jaxpure.load_purifier(module, in_torch=True)
    purified, pull = jax.vjp(lambda x: purify(KEYS, x), X)
    factors = np.asarray(purified / X)
    assert len(set(factors[:, 0, 0, 0].round(4))) == 3
    np.testing.assert_allclose(pull(np.ones_like(X))[0], factors, rtol=1e-6)
    np.testing.assert_array_equal(purify(KEYS[:0:-1], X[:0:-1]), purified[:0:-1])


def test_a_draw_that_only_some_images_cause_follows_their_keys_too():
    purify = jaxpure.load_purifier(Of(lambda _, x: x * torch.rand(()) if (x == 0.5).any() else x), in_torch=True)
    x = X.copy()
    x[1, 0, 0, 0] = 0.5
    purified, pull = jax.vjp(lambda x: purify(KEYS, x), x)
    assert (purified == x).all((1, 2, 3)).tolist() == [True, False, True]
    np.testing.assert_allclose(pull(np.ones_like(x))[0], purified / x, rtol=1e-6)


@pytest.mark.slow
def test_a_random_loop_passes_the_audit_and_runs_under_vmap():
    purify = jaxpure.load_purifier(modules.Iterating(noise=0.01), in_torch=True)
    report = jaxpure.audit(purify, KEYS[:1], X[:1])
    assert (report.shares_noise, report.gradient_matches, report.key_gap > 0.1) == (True, True, True)
    np.testing.assert_array_equal(jax.vmap(purify)(KEYS[:, None], X[:, None])[:, 0], purify(KEYS, X))


def descending(_, x):
    """It needs autograd, and does not turn it on."""
    moved = x.detach().requires_grad_()
    return x - 0.1 * torch.autograd.grad(moved.square().sum(), moved)[0]


@pytest.mark.parametrize(
    ("function", "factor", "slope"),
    [
        (descending, 0.8, 1),
        (lambda _, x: checkpoint(lambda x: 0.5 * x, x, use_reentrant=True) if x.requires_grad else x / 2, 0.5, 0.5),
    ],
)
def test_autograd_inside_a_module(function, factor, slope):
    purify = jaxpure.load_purifier(Of(function), in_torch=True)
    np.testing.assert_allclose(purify(KEYS, X), factor * X, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: purify(KEYS, x).sum())(X), slope)


def test_a_guide_that_differentiates_the_score_is_differentiated_in_turn():
    def gradient(score):
        purify = jaxpure.load_purifier("dda:strength=0.5", score, in_torch=True, horizon=3)
        return jax.jit(jax.grad(lambda x: jnp.square(purify(KEYS, x)).sum()))(X)

    module = Of(lambda _, x, s: -3 * torch.tanh(4 * x + x.roll(1, 2) + torch.sin(300 * s)))
    assert l2_error(gradient(module), gradient(support.curved_score)) < 1e-5


def test_derivatives_that_it_lacks_are_refused_by_name():
    score = jaxpure.load_score(modules.GaussianScore(), in_torch=True)
    expected = jaxpure.gains(support.score, KEYS, X, 3, probes=1).rms
    np.testing.assert_allclose(jaxpure.gains(score, KEYS, X, 3, probes=1).rms, expected, rtol=1e-5)
    with pytest.raises(
        jaxpure.InputError,
        match="forward-mode derivatives of the score, which are not available while GaussianScore runs",
    ):
        jaxpure.gains(score, KEYS, X, 3, worst_at=[0.5])
    with pytest.raises(jaxpure.InputError, match="cannot be differentiated with respect to the diffusion time s"):
        jax.grad(lambda s: score(X, s).sum())(0.5)


def test_a_module_keeps_its_own_precision():
    module = modules.PreActResNet().eval().bfloat16()
    expected = arrays(module(nchw(X).bfloat16()).float())
    np.testing.assert_array_equal(jaxpure.load_classifier(module, in_torch=True)(X), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")  # From inside torch.cond.
def test_a_branch_by_torch_cond_has_its_gradient():
    module = Of(lambda _, x: torch.cond(x[0].mean() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    purify = jaxpure.load_purifier(module, in_torch=True)
    np.testing.assert_allclose(jax.grad(lambda x: purify(KEYS, x).sum())(X), np.cos(X), rtol=1e-6)
