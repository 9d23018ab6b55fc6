"""The cost of a PyTorch purifier."""

import math

import pytest
import torch
from torch import nn

import jaxpure
from jaxpure.attacks.defence import Defence
from jaxpure.data.dataset import Dataset
from jaxpure.evaluation.trials import TriedDefence
from jaxpure.inputs.purifiers import open_purifier
from jaxpure.names import Named
from jaxpure.purifiers.cost import all_calls
from tests import support


class Chain(nn.Module):
    """Three steps of a network, and one pass through a smaller guide."""

    def __init__(self, step=lambda network, x: network(x)):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1))
        self.guide, self.step = nn.Conv2d(3, 3, 1), step

    def forward(self, x):
        for _ in range(3):
            x = x + 0.01 * self.step(self.network, x)
        return (x + 0.01 * self.guide(x)).clamp(0, 1)


def on_two_copies(network, x):
    return sum(network(torch.cat([x, 1 - x])).chunk(2))


def with_own_gradient(network, x):
    with torch.enable_grad():
        z = x.detach().requires_grad_()
        return torch.autograd.grad(network(z).square().sum(), z)[0]


def finished(module, in_torch=True):
    source = open_purifier(Named("own", module), {}, in_torch)
    return source.finish(source.build(None), None, (8, 8, 3))


@pytest.mark.parametrize(("module", "passes"), [(Chain(), 3), (Chain(on_two_copies), 6), (Chain(with_own_gradient), 6)])
def test_the_passes_through_the_largest_network_are_counted(module, passes):
    assert all_calls(finished(module)) == passes


def test_a_module_without_layers_has_no_count_and_one_filter_stays_cheap():
    assert math.isnan(all_calls(finished(nn.Identity())))
    blur, data = finished(nn.Conv2d(3, 3, 3, padding=1), False), Dataset.from_arrays("", support.images(1), None)
    assert all_calls(blur) == 1
    assert TriedDefence(Defence(blur, support.logits), data).is_cheap


@pytest.mark.usefixtures("without_checks")
@pytest.mark.parametrize(("in_torch", "per_pass"), [(True, 3), pytest.param(False, 2, marks=pytest.mark.slow)])
def test_an_evaluation_gives_them_as_its_cost(in_torch, per_pass):
    purify = jaxpure.load_purifier(Chain(), in_torch=in_torch)
    cost = jaxpure.evaluate(purify, support.logits, support.images(1), [0], attack="pgd", iterations=1, budget=0).cost
    assert cost.defence_calls.item() == 3
    assert cost.attack_calls.item() == 3 * per_pass * cost.classifier_calls.item() / 2
