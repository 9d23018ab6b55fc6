"""Our purifier under PyTorch's autograd, and under attacks that are written for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.pytorch import defended
from tests import support
from tests.pytorch.modules import arrays, nchw

X = support.images(4)


def scaling(keys, x):
    """Its derivative is its output over its input, whatever the noise."""
    return x * jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:], minval=0.5))(keys)


def test_each_backward_pass_has_its_own_forward_passes_noise():
    module, x = jaxpure.to_torch(scaling), nchw(X).requires_grad_()
    first, second = module(x), module(x)
    assert (first != second).all() and (first[0] / x[0] != first[1] / x[1]).all()
    for output in (first, second, first):
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x, retain_graph=True)[0], output / x)


def test_a_seed_fixes_the_calls_with_or_without_a_gradient():
    one, same, other = (jaxpure.to_torch(scaling, seed=seed) for seed in (1, 1, 2))
    for _ in range(2):
        expected = one(nchw(X))
        assert torch.equal(same(nchw(X).requires_grad_()), expected)
        assert not torch.equal(other(nchw(X)), expected)


def test_the_gradient_of_a_chain_matches_finite_differences():
    purify = jaxpure.diffusion_purifier(support.score, 5)

    def loss(x):
        return jaxpure.to_torch(purify, support.curved_logits)(x).square().sum()

    x = nchw(X).double().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(x), x)
    step = 1e-2 * gradient / gradient.norm()
    assert gradient.dtype == torch.float64
    assert (loss(x + step) - loss(x - step)).item() / 2e-2 == pytest.approx(gradient.norm().item(), rel=1e-2)


def test_writing_to_the_input_or_the_output_changes_no_gradient():
    x = nchw(X).requires_grad_()
    given = x.clone()
    output = jaxpure.to_torch(None, lambda x: jnp.exp((x**2).mean((1, 2))))(given)
    expected = 2 * x * output.detach()[:, :, None, None] / 64
    total = output.sum()
    output.detach().zero_(), given.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], expected)


def test_memory_is_shared_in_both_directions(monkeypatch):
    x, seen = nchw(X), {}

    def forward(*arguments):
        seen["input"], seen["output"] = arguments[-1], jnp.ones((4, 2))
        return seen["output"]

    monkeypatch.setattr(defended, "_forward", forward)
    output = jaxpure.to_torch(scaling)(x)
    assert seen["input"].unsafe_buffer_pointer() == x.data_ptr()
    assert seen["output"].unsafe_buffer_pointer() == output.data_ptr()


def test_a_shrinking_batch_compiles_few_programs():
    traced = []
    module = jaxpure.to_torch(lambda keys, x: traced.append(len(x)) or x**2)
    for count in range(16, 0, -1):
        x = nchw(support.images(count)).requires_grad_()
        torch.testing.assert_close(torch.autograd.grad(module(x).sum(), x)[0], 2 * x)
    assert traced == [16, 8, 4, 2, 1]


def test_images_with_their_channels_last_are_refused():
    with pytest.raises(
        jaxpure.InputError,
        match=r"floating-point images in \[0, 1\] with shape \(batch, channels, height, width\), "
        r"but got torch.float32 of shape \(4, 8, 8, 3\)",
    ):
        jaxpure.to_torch(scaling)(torch.from_numpy(X))


@pytest.fixture
def defence():
    """Channel 0 leads by 0.02 in the first two images and by 0.2 in the others; a budget moves the lead by twice it."""
    x = torch.full((4, 3, 8, 8), 0.4)
    x[:, 0] += torch.tensor([0.02, 0.02, 0.2, 0.2])[:, None, None]

    def logits(x):
        return jnp.pad(support.logits(x), ((0, 0), (0, 7)), constant_values=-1) - 1e-2 * jnp.arange(10)

    return jaxpure.to_torch(jaxpure.diffusion_purifier(lambda x, s: -x, 1), logits), x, torch.zeros(4, dtype=torch.long)


def test_under_foolbox(defence):
    import foolbox

    module, x, labels = defence
    model = foolbox.PyTorchModel(module, bounds=(0, 1), device="cpu")
    _, attacked, broken = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25)(model, x, labels, epsilons=8 / 255)
    assert broken.tolist() == [True, True, False, False]
    np.testing.assert_allclose(arrays(attacked - x)[..., 0], -8 / 255, atol=1e-6)


@pytest.mark.slow
def test_under_pyautoattack(defence):
    from pyautoattack import AutoAttack

    module, x, labels = defence
    attack = AutoAttack(module, norm="Linf", eps=8 / 255, version="rand", device="cpu", seed=0)
    attack.apgd.n_iter, attack.apgd.eot_iter = 10, 2
    attacked, _ = attack.run_standard_evaluation(x, labels, batch_size=4)
    assert (module(attacked).argmax(1) != labels).tolist() == [True, True, False, False]
    assert (attacked - x).abs().max() <= 8 / 255 + 1e-6
