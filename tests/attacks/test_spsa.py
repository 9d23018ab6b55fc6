"""The estimate from random differences, against the true gradient of a purifier's smooth twin."""

import jax
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.settings import AttackSettings
from jaxpure.protocols import as_pytree
from tests import support
from tests.evaluation import linear
from tests.evaluation.linear import LABELS, X


def mean_gradient(defence, draws):
    def gradient(defence):
        keys = jaxpure.image_keys(0, range(4))
        return defence.gradient(keys, X[:4], Draws(draws, draws), lambda f: cross_entropy(f, LABELS[:4] * 0)).mean

    return np.asarray(jax.jit(gradient)(defence))


@pytest.mark.parametrize(("norm", "budget"), [("linf", 8 / 255), ("l2", 0.5)])
def test_it_has_the_true_gradient_as_its_mean_and_the_error_of_its_probes(norm, budget):
    """With n probes in d dimensions, the squared error is d / n of the squared length. The purifier's noise cancels."""
    logits, noise = as_pytree(linear.logits), linear.gaussian(0.1)
    masked = as_pytree(lambda keys, x: noise(keys, linear.mirrored_through_a_table(keys, x)))
    view = GRADIENTS["spsa"].view(masked, logits, AttackSettings(norm=norm, budget=budget, eot=1))
    exact = mean_gradient(Defence(as_pytree(lambda keys, x: noise(keys, linear.mirrored(x))), logits), 1)
    error = np.square(mean_gradient(view, 1) - exact).sum((1, 2, 3)) / np.square(exact).sum((1, 2, 3))
    assert error.mean() == pytest.approx(support.N / 128, rel=0.25)
    assert np.vdot(mean_gradient(view, 1), exact) / np.vdot(exact, exact) == pytest.approx(1, abs=0.2)


def test_the_eot_samples_share_an_iterations_probes_and_their_calls_are_counted(without_checks):
    chain = jaxpure.diffusion_purifier(support.score, 3)
    result = jaxpure.evaluate(chain, support.logits, X[:2], [0, 0], gradient="spsa", iterations=2, eot=4, draws=1)
    assert result.cost.attack_calls[0] == 2 * (4 + 128) * 3
