"""Modules whose Python code reads the values in tensors: constants translate, and anything else is refused."""

import runpy

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxpure
from tests import support
from tests.pytorch.modules import Of, errors
from tests.support import shared

X, KEYS = support.images(3), jaxpure.image_keys(0, [4, 5, 6])


class Sparsifying(nn.Module):
    """Sets the values near a stored mean to that mean, unless its buffers switch that off."""

    def __init__(self, threshold):
        super().__init__()
        self.register_buffer("threshold", torch.tensor(threshold))
        self.register_buffer("is_updating", torch.tensor(0))
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6])[:, None, None])

    def forward(self, x):
        if self.is_updating:
            self.mean += x.mean()
        return x if self.threshold == 0 else torch.where((x - self.mean).abs() < self.threshold, self.mean, x)


def test_one_line_branches_both_ways_on_the_buffers_of_two_layers():
    purify = jaxpure.load_purifier(nn.Sequential(Sparsifying(0.0), Sparsifying(0.1), Sparsifying(0.0)))
    mean = np.float32([0.4, 0.5, 0.6])
    np.testing.assert_array_equal(purify(KEYS, X), np.where(abs(X - mean) < 0.1, mean, X))


def reading_constants(self, x):
    levels = torch.arange(6, 0, -2)
    for level in levels:
        place = (levels == level).nonzero(as_tuple=True)[0][0]
        x = x * self.table[level] + (0.1 if place == 1 else 0.01) * float(self.table[place])
    filled = x.new_full((len(x),), 3)
    x = x.roll(int(filled[0]) + int(levels.numpy()[0]) + levels.tolist()[2], 3) + torch.full((8,), levels[1]) / 50
    near = torch.arange(8)[:, None] + torch.arange(8) < 5
    mixed = x.clone()
    mixed[:, torch.tensor([True, False, True])] = 2 * x[:, 1:]
    mixed[..., near] = x.flip(1)[:, :, near] ** 2
    levels[levels[2]] = 5
    return mixed[:, :, : levels[2]].flatten(1)[:, torch.arange(120) % 7 == 0]


def test_each_way_to_read_a_constant():
    module = Of(reading_constants, table=torch.linspace(0.8, 1.1, 7))
    output, gradient = errors(jaxpure.load_classifier(module), module, X)
    assert output < 1e-6 and gradient < 1e-6


def through_a_view(_, x):
    total = torch.zeros(2)
    total[1:].add_(x[0].mean())
    return x if total.sum() > 0 else -x


def through_a_list_operator(_, x):
    total = torch.ones(())
    torch._foreach_add_([total], [x[0].mean().detach()])
    return x if total > 0 else -x


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        through_a_list_operator,
        lambda _, x: x if torch.rand(()) < 2 else -x,
        lambda _, x: x if torch.zeros(()).uniform_() < 2 else -x,
        lambda _, x: x + 0 * x[x > -1].mean(),
        lambda _, x: x * torch.ones(2)[x[0, 0, 0, 0].long()],
    ],
)
def test_a_value_that_varies_is_refused_although_every_test_image_gives_the_same(function):
    with pytest.raises(jaxpure.InputError, match=r"values in Python that depend on .*\n.*test_reads.py, line"):
        jaxpure.load_purifier(Of(function))(KEYS, X)


def test_a_score_may_not_branch_on_its_time():
    class Branching(nn.Module):
        def forward(self, x, s):
            return -x if s < 0.9 else x

    with pytest.raises(jaxpure.InputError, match="values in Python"):
        jaxpure.load_score(Branching())(X, 0.1)


def lacking_much(self, x):
    if self.on and x[0].mean() > 0:
        x = x.median(1, keepdim=True).values + x + float(np.random.rand())
    x = x * max(x[0].amax().item(), 1) + torch.randn(8, dtype=torch.cfloat).real
    return x + torch.linalg.svd(x).S[..., None]


def test_a_refusal_lists_all_that_is_missing():
    with pytest.raises(jaxpure.InputError) as refusal:
        jaxpure.load_purifier(Of(lacking_much, on=torch.tensor(True)))(KEYS, X)
    message = str(refusal.value)
    for part in ("4 reasons", "numpy.random", "x[0].mean() > 0", "amax().item()", "linalg.svd(), median()", "complex"):
        assert part in message
    assert "aten" not in message


@pytest.mark.slow
def test_a_diffusers_scheduler_with_a_fourier_filter_translates_at_two_sizes():
    """Loading compares outputs and gradients with PyTorch's. Here the filter is checked against NumPy too."""
    module = runpy.run_path(str(shared("cases/torch_defences.py")))["Sampled"]()
    purify = jaxpure.load_purifier(module)
    for x in (X, np.tile(X, (1, 2, 2, 1))):
        frequency = np.fft.fftfreq(x.shape[1], 1 / x.shape[1])
        change = abs(np.fft.fft2(np.asarray(purify(KEYS, x)) - x, axes=(1, 2)))
        low = frequency[:, None] ** 2 + frequency**2 <= 4
        assert change[:, low].max() < 1e-3 < change[:, ~low].mean()
    assert np.isfinite(jax.grad(lambda x: purify(KEYS, x).sum())(X)).all()
    assert len(module.scheduler.timesteps) == 1000
