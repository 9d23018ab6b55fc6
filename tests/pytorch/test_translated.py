"""A module that is translated to JAX: what it equals, what it can be put under, and what is refused."""

import copy
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jaxpure
from jaxpure.models.tuning import kernels_in
from jaxpure.purifiers.cost import parameters
from jaxpure.pytorch import comparison
from jaxpure.pytorch.operators.table import OPERATORS
from tests import support
from tests.pytorch import modules
from tests.pytorch.modules import Of, arrays, errors, l2_error, nchw

X, KEYS = support.images(3), jaxpure.image_keys(0, [4, 5, 6])


@pytest.fixture(scope="module")
def resnet():
    module = modules.PreActResNet()
    return module, jaxpure.load_classifier(module)


@pytest.mark.slow
def test_a_preactivation_resnet_at_any_batch_and_size(resnet):
    module, logits = resnet
    for x in (X[:1], np.random.default_rng(0).random((7, 12, 12, 3), np.float32)):
        output, gradient = errors(logits, module, x)
        assert output < 1e-4 and gradient < 5e-3


@pytest.mark.slow
def test_a_wide_resnet_with_silu():
    module = modules.PreActResNet((16, 64), F.silu)
    output, gradient = errors(jaxpure.load_classifier(module), module, X)
    assert output < 1e-5 and gradient < 1e-4


@pytest.mark.slow
def test_a_unet_whose_time_has_an_entry_per_image():
    module = modules.FilteredUNet()
    score = jaxpure.load_score(module)
    output, gradient = errors(score, module, 2 * X - 1, 0.3)
    assert output < 1e-4 and gradient < 1e-4
    times = np.float32([0.1, 0.2, 0.9])
    np.testing.assert_allclose(score(X, times), arrays(module(nchw(X), torch.tensor(times))), atol=1e-4)


def test_the_users_module_and_generators_are_left_alone():
    module = modules.PreActResNet()
    module.norm.eval()
    before, modes = copy.deepcopy(module.state_dict()), [part.training for part in module.modules()]
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    expected = torch.rand(1), np.random.rand(), random.random()
    for in_torch in (False, True):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        jax.grad(lambda x: jaxpure.load_classifier(module, in_torch=in_torch)(x).sum())(X)  # noqa: B023
        assert (torch.rand(1), np.random.rand(), random.random()) == expected
    assert [part.training for part in module.modules()] == modes
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())


def test_its_weights_are_the_leaves(resnet):
    module, logits = resnet
    assert parameters(logits) == sum(parameter.numel() for parameter in module.parameters())
    theirs = copy.deepcopy(module).eval()
    theirs(nchw(X)).square().sum().backward()
    ours = jax.jit(jax.grad(lambda logits: jnp.square(logits(X)).sum()))(logits).network.weights.tensors
    assert l2_error(ours["stem.weight"].kernel[...], theirs.stem.weight.grad.permute(2, 3, 1, 0).numpy()) < 1e-4
    assert l2_error(ours["norm.bias"][...], theirs.norm.bias.grad.numpy()) < 1e-4


def test_tangents_under_vmap(resnet):
    module, logits = resnet
    x, v = support.images(6).reshape(2, *X.shape), support.images(6, seed=1).reshape(2, *X.shape)
    ours = jax.jit(jax.vmap(lambda x, v: jax.jvp(logits, (x,), (v,))[1]))(x, v)
    theirs = torch.autograd.functional.jvp(copy.deepcopy(module).eval(), *(nchw(np.vstack(a)) for a in (x, v)))[1]
    assert l2_error(ours.reshape(6, -1), arrays(theirs)) < 1e-4


def test_convolutions_take_our_kernel_and_images_stay_channels_last(resnet):
    _, logits = resnet
    assert kernels_in(logits) == kernels_in(jaxpure.load_classifier("demo-classifier"))
    program = jax.jit(lambda logits, x: logits(x)).lower(logits, X).as_text()
    assert program.count("custom_call @jaxpure_forward") >= 4
    assert not [line for line in program.splitlines() if "stablehlo.transpose" in line and "x8x8x" in line]


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators_in_half_precision(platform):
    score = jaxpure.load_score(modules.FilteredUNet(), precision="bfloat16")
    gradient = jax.jit(jax.grad(lambda x: score(x, 0.3).sum()))
    lines = jax.export.export(gradient, platforms=[platform])(X).mlir_module().splitlines()
    assert any("stablehlo.convolution" in line and "bf16" in line for line in lines)


@pytest.mark.slow
def test_half_precision_rounds_and_no_more(resnet):
    module, logits = resnet
    assert 1e-5 < l2_error(jaxpure.load_classifier(module, precision="bfloat16")(X), logits(X)) < 2e-2


def test_a_mean_and_a_deviation_are_applied():
    logits = jaxpure.load_classifier(modules.Brightest(), mean=(0.1, 0.2, 0.3), std=[0.5])
    np.testing.assert_allclose(logits(X), support.logits((X - np.float32([0.1, 0.2, 0.3])) / 0.5), rtol=1e-5)


def test_noise_follows_the_images_key_in_both_passes():
    purify = jaxpure.load_purifier(modules.Noising())
    x = X / 2
    purified = purify(KEYS, x)
    np.testing.assert_array_equal(purify(KEYS[::-1], x[::-1])[::-1], purified)
    np.testing.assert_allclose(purify(KEYS[1:2], x[1:2]), purified[1:2], rtol=1e-6)
    assert np.std(purified / x) == pytest.approx(0.1, rel=0.1)
    assert abs(np.corrcoef(np.reshape(purified / x, (3, -1)))[0, 1]) < 0.25
    np.testing.assert_allclose(jax.grad(lambda x: purify(KEYS, x).sum())(x), purified / x, rtol=1e-5)


def held_still(_, x):
    with torch.no_grad():
        scale = x.mean((1, 2, 3), keepdim=True)
    return (x + (x.round() - x).detach()) * scale


def test_what_is_detached_has_no_gradient():
    gradient = jax.grad(lambda x: jaxpure.load_purifier(Of(held_still))(KEYS, x).sum())(X)
    np.testing.assert_allclose(gradient, np.broadcast_to(X.mean((1, 2, 3), keepdims=True), X.shape), rtol=1e-5)


def unregistered(self, x):
    return self.layers[0](x.mul_(2)).mean((2, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.DataParallel(modules.PreActResNet()).double(),
        lambda: Of(lambda _, x: F.log_softmax(F.adaptive_avg_pool2d(x, 1).squeeze(), dim=1)),
        lambda: Of(lambda _, x: F.adaptive_avg_pool2d(x, 1).squeeze(), lock=threading.Lock(), library=torch),
    ],
    ids=["parallel in float64", "fails on one image", "cannot be copied"],
)
@pytest.mark.parametrize("in_torch", [False, True])
def test_modules_as_they_are_written(make, in_torch):
    expected = arrays(make().float().eval()(nchw(X)))
    np.testing.assert_allclose(jaxpure.load_classifier(make(), in_torch=in_torch)(X), expected, atol=1e-5)


def test_a_layer_in_a_plain_list_is_in_evaluation_mode_too():
    logits = jaxpure.load_classifier(Of(unregistered, layers=[nn.BatchNorm2d(3)]))
    np.testing.assert_allclose(logits(X), 2 * X.mean((1, 2)), rtol=1e-4)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (4 * x).round() / 4)
    backward = staticmethod(lambda context, cotangent: cotangent)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: torch.lgamma(x + 1) * torch.erfinv(x / 2), r"calls erfinv\(\), lgamma\(\), which"),
        (lambda _, x: x if x[0].mean() > 0 else -x, r"values in Python that depend on .*\n.*test_translated.py, line"),
        (lambda _, x: x * x[0, 0, 0, 0].ge(0).sum().item(), "values in Python"),
        (lambda _, x: x + 0 * torch.from_numpy(x.detach().numpy()), "values in Python"),
        (lambda _, x: x + 0 * x.data_ptr(), "cannot be exported"),
        (lambda _, x: x + torch.randn(8, dtype=torch.cfloat).imag, "it draws complex noise"),
        (lambda _, x: x.flip(3) if random.random() < 2 else x, "draws random numbers from Python's random"),
        (lambda _, x: x + float(np.random.rand()), "draws random numbers from numpy.random"),
        (lambda _, x: x + torch.manual_seed(0).initial_seed() + torch.rand(1), "seeds its own noise"),
        (lambda _, x: x + torch.rand(1, generator=torch.Generator()), "seeds its own noise"),
        (lambda _, x: x - x.mean(), "depends on the other images"),
        (lambda _, x: x - x.mean() + torch.rand_like(x), "depends on the other images"),
        (lambda _, x: x + 0.01 * torch.compiler.is_exporting(), "differ in their outputs, by 1.0e-02"),
        (lambda _, x: StraightThrough.apply(x), "differ in their gradients, by 1.0e"),
    ],
)
def test_a_refusal_names_the_cause_and_offers_pytorch(function, message, capfd):
    purify = jaxpure.load_purifier(Of(function))
    with pytest.raises(jaxpure.InputError, match=message) as refusal:
        jax.jit(lambda purify, x: purify(KEYS, x))(purify, X)
    assert "--in-torch" in str(refusal.value)
    assert capfd.readouterr() == ("", "")
    assert jaxpure.load_purifier(Of(function), in_torch=True)(KEYS, X).shape == X.shape


def test_each_size_is_compared_and_under_the_modules_own_draws(monkeypatch):
    purify = jaxpure.load_purifier(modules.Noising())
    purify(KEYS, X)
    monkeypatch.setitem(OPERATORS, "mul.Tensor", lambda a, b: OPERATORS["mul.Scalar"](a, 1.01 * b))
    with pytest.raises(jaxpure.InputError, match="differ in their outputs"):
        purify(KEYS, X[:, :6])


class Steeper(torch.autograd.Function):
    """Its gradient is 1% off, in float32 alone or in every precision."""

    @staticmethod
    def forward(context, x, always):
        context.factor = 1.01 if always or x.dtype == torch.float32 else 1
        return 1 * x

    @staticmethod
    def backward(context, cotangent):
        return context.factor * cotangent, None


def test_a_small_error_of_the_gradient_passes_only_if_float64_has_none():
    def load(always):
        return jaxpure.load_purifier(Of(lambda self, x: Steeper.apply(self.conv(x), always), conv=nn.Conv2d(3, 3, 1)))

    assert load(always=False)(KEYS, X).dtype == jnp.float32
    with pytest.raises(jaxpure.InputError, match="differ in their gradients, by 9.9e-03"):
        load(always=True)(KEYS, X)


def test_a_module_that_insists_on_a_gpu_is_offered_pytorch():
    with pytest.raises(jaxpure.InputError, match=r"(?s)fails on the CPU, where it must run to be exported.*--in-torch"):
        jaxpure.load_purifier(Of(lambda _, x: x + torch.ones(8).cuda()))(KEYS, X)


def test_a_long_loop_is_not_unrolled(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_OPERATORS", 300)
    with pytest.raises(jaxpure.InputError, match=r"runs 4\d\d operators per call, but at most 300"):
        jaxpure.load_purifier(nn.Sequential(*[nn.Tanh()] * 400))(KEYS, X)


def counting(self, x):
    self.calls += 1
    return x.mean((2, 3)) * self.calls


IN_TRAINING = nn.BatchNorm2d(3)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Of(lambda _, x: (x.mean((2, 3)), x)), "returns a tuple for x of shape"),
        (Of(lambda _, x: x), r"must return one tensor of floats, of shape \(1, classes\)"),
        (
            nn.Sequential(nn.Flatten(), nn.Linear(5, 2)),
            r"fails when it is called as module\(x\) on x of shape \(1, 3, 8, 8\).*mat1",
        ),
        (
            Of(lambda _, x: x.mean((2, 3)) + torch.rand(3)),
            "is treated as random, because it draws random numbers from torch",
        ),
        (Of(lambda _, x: x.mean((2, 3)) / 0), "contains NaN or infinite values"),
        (Of(counting, calls=0), "a different output when it is called again"),
        (Of(lambda _, x: IN_TRAINING(x).mean((2, 3))), "calls a BatchNorm2d that is in training mode"),
    ],
)
@pytest.mark.parametrize("in_torch", [False, True])
def test_what_is_no_classifier_is_refused_either_way(module, message, in_torch):
    with pytest.raises(jaxpure.InputError, match=message) as refusal:
        jaxpure.load_classifier(module, in_torch=in_torch)(X)
    assert "--in-torch" not in str(refusal.value)
    assert IN_TRAINING.num_batches_tracked == 0


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_module_without_a_gradient_runs_and_is_not_given_one_of_zero(in_torch):
    purify = jaxpure.load_purifier(Of(torch.no_grad()(lambda _, x: x**2)), in_torch=in_torch)
    np.testing.assert_allclose(purify(KEYS, X), X**2, rtol=1e-6)
    with pytest.raises(jaxpure.InputError, match=r"does not have a gradient in PyTorch.*Use --gradient bpda"):
        jaxpure.evaluate(purify, support.logits, X, [0, 1, 2], attack="pgd")


@pytest.mark.parametrize("in_torch", [False, True])
def test_pytorchs_wrong_gradient_of_a_norm_on_one_image_is_avoided(in_torch):
    """The cotangent of this batch norm has its channels last, which PyTorch misreads for a batch of one."""
    module = Of(lambda self, x: self.norm(x).flatten(2).transpose(1, 2).flatten(1), norm=nn.BatchNorm2d(3, eps=1e-9))
    logits = jaxpure.load_classifier(module, in_torch=in_torch)
    np.testing.assert_allclose(jax.vjp(logits, X[:1])[1](X[1:2].reshape(1, -1))[0], X[1:2], rtol=1e-6)


def test_a_module_where_a_loaded_one_belongs_is_told_of_the_loaders():
    with pytest.raises(jaxpure.InputError, match="Brightest is a PyTorch module. Give it to jaxpure.load_classifier"):
        jaxpure.pgd(modules.Brightest(), X, [0, 1, 2])
    with pytest.raises(jaxpure.InputError, match=r"\(batch, height, width, channels\), not \(3, 3, 8, 8\)"):
        jaxpure.load_score(modules.GaussianScore())(np.moveaxis(X, -1, 1), 0.1)


def test_evaluate_takes_a_module_as_it_is(without_checks):
    labels, options = X.mean((1, 2)).argmax(1), {"attack": "pgd", "iterations": 1, "budget": 0.1}
    ours, expected = (
        jaxpure.evaluate(None, logits, X, labels, **options) for logits in (modules.Brightest(), support.logits)
    )
    np.testing.assert_allclose(*ours.attacked.values(), *expected.attacked.values(), atol=1e-6)
