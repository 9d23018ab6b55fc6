import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.errors import InputError
from tests import support

WEIGHTS = np.random.default_rng(0).standard_normal((support.N, 4)).astype(np.float32) / 8
LABELS = np.array([0, 3, 1])


def logits(x):
    return x.reshape(len(x), -1) ** 2 @ WEIGHTS


@pytest.mark.parametrize(("norm", "budget"), [("linf", 0.3), ("l2", 2.0)])
def test_iterates_follow_a_pytorch_loop(norm, budget):
    x = z = torch.tensor(support.images(3))
    for _ in range(7):
        z = z.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(z.flatten(1) ** 2 @ torch.tensor(WEIGHTS), torch.tensor(LABELS))
        (g,) = torch.autograd.grad(loss, z)
        change = z - x + budget / 4 * (g.sign() if norm == "linf" else g / g.flatten(1).norm(dim=1).view(-1, 1, 1, 1))
        z = (x + (change.clamp(-budget, budget) if norm == "linf" else change.renorm(2, 0, budget))).clamp(0, 1)
    ours = jaxpure.pgd(logits, x.numpy(), LABELS, norm=norm, budget=budget, iterations=7)
    np.testing.assert_allclose(ours, z.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
def test_the_random_start_is_in_the_ball_and_belongs_to_its_image(norm, order):
    x, keys = support.images(3), jaxpure.image_keys(0, [4, 5, 6])
    start = jaxpure.pgd(logits, x, LABELS, keys, norm=norm, budget=0.1, iterations=0)
    lengths = np.linalg.norm((start - x).reshape(3, -1), order, axis=1)
    assert ((lengths > 0.09) & (lengths <= 0.1 + 1e-6)).all()
    np.testing.assert_allclose(
        jaxpure.pgd(logits, x[2:], LABELS[2:], keys[2:], norm=norm, budget=0.1, iterations=0), start[2:], atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_the_papers_attack_breaks_a_real_classifier():
    classifier, data = (
        jaxpure.load_classifier(support.shared("data/resnet20-12fca82f.th")),
        np.load(support.shared("data/cifar10_test.npz")),
    )
    x, labels = data["images"][:8] / np.float32(255), data["labels"][:8]
    attacked = jaxpure.pgd(classifier, x, labels, jaxpure.image_keys(0, np.arange(8)))
    assert (classifier(attacked).argmax(-1) != labels).all()


def test_a_budget_in_pixel_values_is_refused():
    with pytest.raises(InputError, match="Did you mean 8/255"):
        jaxpure.pgd(logits, support.images(3), LABELS, budget=8)


def test_an_image_whose_gradient_is_not_finite_does_not_pass_for_attacked():
    x = support.images(3)
    x[1, 0, 0, 0] = 0
    attacked = jaxpure.pgd(lambda x: logits(x**0.5 - x**0.5 + x), x, LABELS, iterations=2)
    assert list(np.isfinite(attacked).all((1, 2, 3))) == [True, False, True]


def test_pgd_sign_moves_every_pixel_alike_under_l2():
    x = support.images(3)
    result = jaxpure.evaluate(None, logits, x, LABELS, attack="pgd-sign", norm="l2", budget=0.1, iterations=1)
    np.testing.assert_allclose(abs(result.attacked["none", "pgd-sign", "exact"] - x), 0.1 / support.N**0.5, atol=1e-6)
