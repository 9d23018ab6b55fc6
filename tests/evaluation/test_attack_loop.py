"""What happens between an attack's stages, and which attacks are shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks import search
from jaxpure.attacks.apgd import APGD
from tests import support

RED = np.float32([1, 0, 0])
X = 0.5 + 0.02 * RED * np.ones((8, 8, 8, 3), np.float32)
LABELS = np.zeros(8, int)


@pytest.mark.parametrize("shifts", [(0.005, 0.01), (0.01, 0.005)])
def test_of_candidates_that_fail_the_nearest_to_success_is_kept(shifts, monkeypatch):
    monkeypatch.setattr(APGD, "candidates", lambda self, state: [state.clean - shift * RED for shift in shifts])
    result = jaxpure.evaluate(None, support.logits, X, LABELS, attack="apgd-ce", iterations=1)
    np.testing.assert_allclose(result.attacked["none", "apgd-ce", "exact"], X - 0.01 * RED, atol=1e-7)


def test_a_later_stages_curve_starts_from_what_the_real_defence_left():
    @jax.tree_util.register_static
    class Coin:
        """Half of its draws are wrong, and none of its surrogate's."""

        def __call__(self, keys, x):
            return jnp.where(jax.vmap(jax.random.bernoulli)(keys)[:, None, None, None], x, x[..., ::-1])

        def surrogate(self, factor):
            return jax.tree_util.Partial(lambda keys, x: x)

    options = {"attack": "autoattack-rand", "gradient": "surrogate", "iterations": 1, "eot": 1, "draws": 50}
    curve = jaxpure.evaluate(Coin(), support.logits, X, LABELS, budget=0.001, **options).curve.in_loop_accuracy
    assert list(curve) == pytest.approx([1, 1, 0.5, 0.5], abs=0.08)


def test_the_stage_that_breaks_an_image_is_named():
    """Rounding hides every gradient, so the suite runs to its last stage: 50 queries for each iteration."""
    result = jaxpure.evaluate(
        lambda keys, x: jnp.round(255 * x) / 255, support.logits, X, LABELS, attack="autoattack", iterations=4
    )
    assert any("the black-box square broke 100.0% of the images" in warning for warning in result.warnings)
    before_square = (1 + 2 + 2) * 5  # apgd-ce, and apgd-t and fab-t toward two classes.
    assert result.curve.iteration.max() == before_square + 4 * 50


def test_one_attack_on_the_classifier_serves_every_purifier_and_does_not_stop_at_success(monkeypatch):
    ticks, timed = [], search.run_search.timed

    def counted(view, attack, count, state):
        after, seconds = timed(view, attack, count, state)
        ticks.append((after.tick - state.tick).sum())
        return after, seconds

    monkeypatch.setattr(search.run_search, "timed", counted)
    purifiers = {"noisy": support.noisy, "darker": lambda keys, x: x / 2}
    result = jaxpure.evaluate(
        purifiers, support.logits, X, LABELS, attack="apgd-ce", gradient="classifier", iterations=4
    )
    assert result.curve.query("iteration == 1").in_loop_accuracy.max() == 0
    assert sum(ticks) == len(X) * 5
