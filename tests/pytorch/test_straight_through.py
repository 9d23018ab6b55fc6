"""The straight-through gradient of PyTorch modules, both translated and run in PyTorch through a callback."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxpure
from jaxpure import blocks
from jaxpure.attacks.straight_through import hides_gradient, straight_through
from jaxpure.pytorch.straight_through import StraightThrough
from tests import support
from tests.attacks.test_straight_through import KEYS, X, assert_close, gradient
from tests.pytorch.modules import Of

BOTH = pytest.mark.parametrize("in_torch", [False, True], ids=["translated", "in torch"])


def load(function, in_torch=True):
    return jaxpure.load_purifier(Of(lambda _, x: function(x)), in_torch=in_torch)


def passed(purify, x=X):
    return gradient(lambda x: straight_through(purify)(KEYS, x), x)


@torch.no_grad()
def decorated(x):
    return x.sin()


def steps(x):
    rounded = (4 * x).round() + torch.floor(3 * x) + (2 * x).ceil_() + torch.trunc(5 * x) + (x - 0.5).sign()
    return rounded + x // 0.5 + torch.div(x, 0.25, rounding_mode="trunc")


def detaching(x):
    with torch.no_grad():
        squared = x * x
    with torch.set_grad_enabled(False):
        cubed = x**3
    return x + squared + cubed + decorated(x) + x.detach().exp() + x.data.cos()


MASKED = {
    "steps": (steps, lambda x: 21 * x),
    "detaching": (detaching, lambda x: x + x**2 + x**3 + jnp.sin(x) + jnp.exp(x) + jnp.cos(x)),
    "wholly detached": (decorated, jnp.sin),
    "the mean of a draw": (lambda x: torch.normal(2 * x, 0.1), lambda x: 2 * x),
    "abs and norms": (
        lambda x: ((x - 0.5).abs() + (x - 0.5).norm(1, dim=1, keepdim=True)).detach(),
        lambda x: abs(x - 0.5) + abs(x - 0.5).sum(3, keepdims=True),
    ),
}


@BOTH
@pytest.mark.parametrize(("masked", "twin"), MASKED.values(), ids=MASKED)
def test_a_masked_module_keeps_its_values_and_gets_its_twins_gradient(masked, twin, in_torch):
    purify = load(masked, in_torch)
    assert hides_gradient(purify, KEYS, X)
    np.testing.assert_array_equal(straight_through(purify)(KEYS, X), purify(KEYS, X))
    assert_close(passed(purify), gradient(twin))


@BOTH
def test_a_hand_written_estimator_is_not_counted_twice(in_torch):
    assert_close(passed(load(lambda x: x + (x.round() - x).detach(), in_torch)), gradient(lambda x: x))


@BOTH
def test_the_exact_gradient_of_a_detached_module_is_still_refused(in_torch):
    purify = load(decorated, in_torch)
    passed(purify)
    with pytest.raises(jaxpure.InputError, match="does not have a gradient in PyTorch"):
        gradient(lambda x: purify(KEYS, x))


@BOTH
def test_an_ordinary_module_hides_nothing(in_torch):
    layers = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.Softmax(1))
    module = Of(lambda self, x: self.layers(x + torch.randn_like(x)).abs().log_softmax(2), layers=layers)
    assert not hides_gradient(jaxpure.load_purifier(module, in_torch=in_torch), KEYS, X)


def test_a_translated_cast_to_bytes_stays_masked():
    assert not passed(load(lambda x: (255 * x).byte() / 255, in_torch=False)).any()


def with_a_number_from_numpy(x):
    frozen = (2 * x).detach().requires_grad_(False)
    return frozen + 0 * float(x.detach().numpy().mean())


def in_place(x):
    x.data.mul_(4).round_()
    return x.detach_().floor_divide_(2)


IN_TORCH_ALONE = {
    "inference mode": (torch.inference_mode()(lambda x: (x * x).sin()), lambda x: jnp.sin(x * x)),
    "a reentrant checkpoint": (torch.no_grad()(lambda x: checkpoint(torch.sin, x, use_reentrant=True)), jnp.sin),
    "in place": (in_place, lambda x: 2 * x),
    "a number from NumPy": (with_a_number_from_numpy, lambda x: 2 * x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("masked", "twin"), IN_TORCH_ALONE.values(), ids=IN_TORCH_ALONE)
def test_autograd_passes_other_forms_of_detaching(masked, twin):
    assert_close(passed(load(masked)), gradient(twin))


def test_a_detached_score_is_passed_inside_a_chain():
    score = jaxpure.load_score(Of(lambda _, x, s: -decorated(x)), in_torch=True)
    twin = jaxpure.diffusion_purifier(lambda x, s: -jnp.sin(x), 3)
    assert_close(passed(jaxpure.diffusion_purifier(score, 3)), gradient(lambda x: twin(KEYS, x)))


def test_a_gradient_that_the_defence_takes_itself_stays_exact():
    energy = load(lambda x: x * x.detach())

    def guide(x, step):
        return step.take(x)[0] - 0.1 * jax.grad(lambda x: energy(step.keys, x).sum())(x)

    purify = blocks.chain(support.score, 2, guide)
    twin = blocks.chain(support.score, 2, lambda x, step: step.take(x)[0] - 0.1 * x)
    assert_close(jax.vjp(lambda x: straight_through(purify)(KEYS, x), X)[0], twin(KEYS, X))


@torch.enable_grad()
def optimised(x):
    z = x.detach().clone().requires_grad_()
    optimiser = torch.optim.SGD([z], lr=0.1)
    z.square().sum().backward()
    optimiser.step()
    return z.detach()


@torch.enable_grad()
def descending(x):
    z = x.detach().requires_grad_()
    return x - torch.autograd.grad((z * z.detach()).sum(), z)[0] / 4


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (optimised, "non-leaf"),
        (descending, "its output changes"),
        (lambda x: torch.from_numpy(x.detach().numpy() ** 2), "outside PyTorch"),
    ],
    ids=["an optimiser", "an inner gradient", "NumPy"],
)
def test_what_autograd_cannot_pass_is_refused_while_tracing(function, cause):
    purify = load(function)
    np.testing.assert_array_equal(straight_through(purify)(KEYS, X), purify(KEYS, X))
    with pytest.raises(jaxpure.InputError, match=f"does not have a straight-through gradient.*{cause}"):
        jax.eval_shape(jax.grad(lambda x: straight_through(purify)(KEYS, x).sum()), X)


def test_a_branch_that_the_trial_missed_gets_the_exact_gradient(caplog):
    purify = load(lambda x: 3 * x + optimised(x) if (x == 0.5).any() else x.round())
    assert_close(passed(purify, jnp.full_like(X, 0.5)), gradient(lambda x: 3 * x))
    assert "uses the exact gradient instead" in caplog.text


def test_other_threads_and_later_calls_keep_pytorchs_rules():
    x = 2 * torch.ones(1, requires_grad=True)

    def passes():
        return decorated(x).requires_grad, x.detach().requires_grad

    with StraightThrough(), concurrent.futures.ThreadPoolExecutor(1) as other:
        assert passes() == (True, True)
        assert other.submit(passes).result() == (False, False)
    assert passes() == (False, False)
    assert torch.is_grad_enabled()
