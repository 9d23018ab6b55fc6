"""Attacks on 8-bit images, against the best that any 8-bit image can do to a linear classifier."""

import numpy as np
import pytest

import jaxpure
from jaxpure.errors import InputError
from jaxpure.threats.norms import threat_model
from tests import support
from tests.evaluation import linear
from tests.evaluation.linear import X, robust

pytestmark = pytest.mark.usefixtures("without_checks")
LABELS, SLOPES = linear.distances(X, classes=2)[0], linear.WEIGHTS[:, 0] - linear.WEIGHTS[:, 1]


def best_fall(norm, budget):
    """The most that whole pixel steps take off the margin. Under L2, steps are bought in the order of their worth."""
    slopes = np.abs(SLOPES) / 255
    if norm == "linf":
        return int(budget * 255) * slopes.sum()
    prices = np.broadcast_to(2 * np.arange(30) + 1, (len(slopes), 30))
    order = np.argsort(-(slopes[:, None] / prices), axis=None)
    return np.repeat(slopes, 30)[order][prices.ravel()[order].cumsum() <= (budget * 255) ** 2].sum()


def assert_allowed(images, clean, norm, budget):
    np.testing.assert_array_equal(images, np.round(images * 255) / np.float32(255))
    assert threat_model(norm, budget).distance(clean, images).max() <= budget + 1e-5


@pytest.mark.parametrize(("norm", "budget"), [("linf", 1.9 / 255), ("l2", 0.02), ("l2", 0.3)])
def test_rounding_stays_within_the_budget_and_loses_nothing_that_8_bits_allow(norm, budget):
    """Plain rounding would leave the first budget, and erase the whole perturbation at the second."""
    options = {"attack": "pgd", "norm": norm, "budget": budget, "iterations": 8, "quantize": True}
    result = jaxpure.evaluate(None, linear.two_logits, X, LABELS, **options)
    (images,) = result.attacked.values()
    assert_allowed(images, X, norm, budget)
    np.testing.assert_allclose(abs((images - X).reshape(len(X), -1) @ SLOPES), best_fall(norm, budget), rtol=0.01)


@pytest.mark.parametrize(
    "attack",
    ["apgd-ce", *(pytest.param(name, marks=pytest.mark.slow) for name in ("auto", "staged", "bpda-eot", "fab-t"))],
)
def test_an_attack_does_not_stop_at_a_success_that_rounding_undoes(attack):
    """Every margin is 90% of what 8 bits allow, so an iterate crosses the boundary before its rounding does."""
    x, offset = np.full_like(X[:2], 128 / 255), 0.9 * best_fall("l2", 0.02)

    def logits(images):
        return linear.two_logits(images) - linear.two_logits(x[:1]) + np.float32([offset, 0])

    options = {"attack": attack, "norm": "l2", "budget": 0.02, "iterations": 20, "quantize": True}
    assert robust(jaxpure.evaluate(None, logits, x, [0, 0], **options)) == [0]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_equal_changes_and_images_of_more_than_8_bits_are_rounded_within_the_budget(norm):
    ball, clean = threat_model(norm, 1.2 / 255 if norm == "linf" else 0.03), support.images(4)
    for start in (clean, X[:4]):
        images = np.asarray(ball.rounded(start, ball.project(start, start + 1)))
        assert_allowed(np.round(images * 255) / np.float32(255), start, norm, ball.budget)
        assert (images - start).sum((1, 2, 3)).min() > 50 / 255
        np.testing.assert_array_equal(ball.rounded(start, images), images)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (X, {"budget": [0.9 / 255, 8 / 255]}, "below one pixel step"),
        (X, {"budget": 0.003, "norm": "l2"}, "below one pixel step"),
        (support.images(16), {"budget": 0.01, "norm": "l2"}, "more than 8 bits"),
    ],
)
def test_a_budget_that_holds_no_other_8_bit_image_is_refused(images, options, message):
    with pytest.raises(InputError, match=message):
        jaxpure.evaluate(None, linear.two_logits, images, LABELS, quantize=True, **options)
