import importlib.util
import sys
import types

import jax
import numpy as np
import pytest
import torch
from safetensors import safe_open
from scipy import ndimage, special

import jaxpure
from jaxpure import blocks
from jaxpure.attacks.local_filters import filtered, first_logits
from jaxpure.checkpoints.hub import registered_weights
from jaxpure.checkpoints.lpips import VGG16, load_lpips
from jaxpure.errors import InputError, RunError
from jaxpure.models.lpips import LPIPS
from tests import support
from tests.evaluation import linear

X, LABELS = linear.X[:6], linear.LABELS[:6]
RNG = np.random.default_rng(0)


@pytest.fixture
def peer(monkeypatch):
    """The `lpips` package on the real weights. Its torchvision does not load here, so the test lays out VGG-16."""
    try:
        path = registered_weights(VGG16, "model.safetensors")
    except RunError as error:
        support.unavailable(f"needs the Hugging Face hub: {error}")
    layers, channels = [], 3
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512):
        layers += (
            [torch.nn.Conv2d(channels, width, 3, padding=1), torch.nn.ReLU()] if width else [torch.nn.MaxPool2d(2)]
        )
        channels = width or channels
    vgg = torch.nn.ModuleDict({"features": torch.nn.Sequential(*layers)})
    with safe_open(path, "pt") as weights:
        vgg.load_state_dict({name: weights.get_tensor(name) for name in vgg.state_dict()})
    with monkeypatch.context() as patch:
        patch.setitem(
            sys.modules, "torchvision", types.SimpleNamespace(models=types.SimpleNamespace(vgg16=lambda **_: vgg))
        )
        return importlib.import_module("lpips").LPIPS(net="vgg", verbose=False)


@pytest.mark.optimised
@pytest.mark.parametrize(
    "shape", [(32, 32, 3), pytest.param((19, 30, 1), marks=pytest.mark.slow)], ids=["colour", "grey"]
)
def test_the_distance_and_its_gradient_are_those_of_the_lpips_package(peer, shape):
    clean = np.asarray(jaxpure.load_data("demo-images")[0][:3, : shape[0], : shape[1], : shape[2]])
    moved = np.float32(clean + RNG.normal(size=clean.shape) * np.reshape([0.01, 0.05, 0.3], (3, 1, 1, 1))).clip(0, 1)
    first, second = (torch.tensor(each.transpose(0, 3, 1, 2), requires_grad=True) for each in (clean, moved))
    theirs = peer(first, second, normalize=True).ravel()
    theirs.sum().backward()

    @jax.jit
    def with_gradient(network):
        distance, pull_back = jax.vjp(network.distance_from(clean), moved)
        return distance, pull_back(np.ones(3, np.float32))[0]

    ours, gradient = with_gradient(load_lpips())
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4)
    assert support.error(gradient, support.nhwc(second.grad.numpy())) < 1e-3


def test_missing_weights_and_small_images_are_refused(monkeypatch):
    monkeypatch.setattr("jaxpure.threats.lpips.load_lpips", LPIPS)
    with pytest.raises(InputError, match="at least 16 pixels on each side, but the selected images are 8 by 8"):
        jaxpure.evaluate(None, support.logits, X, LABELS % 3, norm="lpips")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install --no-deps lpips"):
        load_lpips.__wrapped__()


def test_a_shared_kernel_on_a_flat_guide_is_scipys_correlation():
    images, quadrant = RNG.random((1, 6, 9, 3), np.float32), RNG.normal(size=(2, 4)).astype(np.float32)
    kernel = special.softmax(np.pad(quadrant, ((1, 0), (3, 0)), "reflect"))
    ours = filtered(images, np.broadcast_to(quadrant, (1, 6, 9, 2, 4)), 0 * images)
    np.testing.assert_allclose(ours, ndimage.correlate(images, kernel[None, :, :, None], mode="mirror"), atol=1e-6)


def test_each_pixel_has_its_own_kernel_and_the_guide_weighs_its_neighbours():
    images, guide = RNG.random((1, 5, 5, 3), np.float32), RNG.random((1, 5, 5, 3), np.float32) / 10
    logits = RNG.normal(size=(1, 5, 5, 2, 2)).astype(np.float32)
    colour = np.exp(-(np.abs(guide[0, 1:4, 2:5] - guide[0, 2, 3]).sum(-1) ** 2) / (2 * 0.05**2))
    weights = np.exp(np.pad(logits[0, 2, 3], ((1, 0), (1, 0)), "reflect")) * colour
    expected = np.average(images[0, 1:4, 2:5], (0, 1), weights)
    np.testing.assert_allclose(filtered(images, logits, guide)[0, 2, 3], expected, rtol=1e-5)


def test_a_filter_starts_as_the_identity():
    logits = first_logits((7, 7))
    assert np.exp(logits[0, 0]) > 0.9999 and np.allclose(np.exp(logits).ravel()[1:], 1e-5)
    np.testing.assert_allclose(filtered(X, np.broadcast_to(logits, (6, 8, 8, 4, 4)), 0 * X), X, atol=1e-3)


def test_the_low_frequency_attack_uses_its_budget_and_no_more(small_lpips, without_checks):
    """A classifier that cannot be broken keeps the attack going, against the boundary."""
    labels, budget = np.zeros(6, int), 0.002

    def logits(x):
        return linear.two_logits(x) + np.float32([100, 0])

    result = jaxpure.evaluate(None, logits, X, labels, attack="low-frequency", budget=budget, iterations=60)
    (images,) = result.attacked.values()
    distances, fall = np.asarray(blocks.lpips(X, images)), (logits(X) - logits(images)) @ [1, -1]
    assert result.table.norm[0] == "lpips" and (0.8 * budget < distances).all() and (distances <= 1.0001 * budget).all()
    # A step straight along the gradient to the same distance does less than the optimiser.
    straight = (linear.WEIGHTS[:, 1] - linear.WEIGHTS[:, 0]).reshape(X.shape[1:]) * 1e-3
    straight = straight * np.sqrt(budget / np.asarray(blocks.lpips(X, X + straight)))[:, None, None, None]
    assert (fall > (logits(X) - logits(X + straight)) @ [1, -1]).all()
