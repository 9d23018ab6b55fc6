"""What happens between an attack's stages, and which attacks are shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks import search
from jaxpure.attacks.apgd import APGD
from tests import support

pytestmark = pytest.mark.usefixtures("without_checks")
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

    options = {"attack": "autoattack-rand", "gradient": "surrogate", "iterations": 1, "eot": 1}
    curve = jaxpure.evaluate(Coin(), support.logits, X, LABELS, budget=0.001, **options).curve.in_loop_accuracy
    assert list(curve) == pytest.approx([1, 1, 0.5, 0.5], abs=0.08)


@pytest.mark.slow
def test_the_stage_that_breaks_an_image_is_named():
    """Rounding hides every gradient, so the suite runs to its last stage: 50 queries for each iteration."""
    result = jaxpure.evaluate(
        lambda keys, x: jnp.round(255 * x) / 255, support.logits, X, LABELS, attack="autoattack", iterations=4
    )
    assert any("the black-box attack square broke 100.0% of the images" in warning for warning in result.warnings)
    before_square = (1 + 2 + 2) * 5  # apgd-ce, and apgd-t and fab-t toward two classes.
    assert result.curve.iteration.max() == before_square + 4 * 50


def test_one_attack_on_the_classifier_serves_every_purifier_and_does_not_stop_at_success(monkeypatch):
    ticks, timed = [], search.run_search.timed

    def counted(view, attack, count, state):
        after, seconds = timed(view, attack, count, state)
        ticks.append((after.iteration - state.iteration).sum())
        return after, seconds

    monkeypatch.setattr(search.run_search, "timed", counted)
    purifiers = {"noisy": support.noisy, "darker": lambda keys, x: x / 2}
    result = jaxpure.evaluate(
        purifiers, support.logits, X, LABELS, attack="apgd-ce", gradient="classifier", iterations=4
    )
    assert result.curve.query("iteration == 1").in_loop_accuracy.max() == 0
    assert sum(ticks) == len(X) * 5


def test_a_searchs_state_stays_on_the_device_until_it_is_saved(monkeypatch):
    fetched, on_device, device_get, timed = [], [], jax.device_get, search.run_search.timed

    def watched(view, attack, count, state):
        after, seconds = timed(view, attack, count, state)
        on_device.extend(isinstance(array, jax.Array) for array in jax.tree.leaves((state, after)))
        return after, seconds

    monkeypatch.setattr(search.run_search, "timed", watched)
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append(type(tree)) or device_get(tree))
    jaxpure.evaluate(support.noisy, support.logits, X, LABELS, attack="pgd", iterations=12, eot=2, batch=4)
    assert set(on_device) == {True}
    assert fetched.count(search.SearchState) == 1


@pytest.mark.slow
def test_an_accelerator_takes_several_ticks_of_a_short_chain_in_one_call(monkeypatch):
    def attacked(horizon):
        calls.clear()
        purify = jaxpure.diffusion_purifier(support.score, horizon)
        options = {"attack": "pgd", "iterations": 10, "eot": 2, "batch": 16}
        return jaxpure.evaluate(purify, support.logits, X, LABELS, **options).attacked.popitem()[1]

    calls, timed = [], search.run_search.timed
    monkeypatch.setattr(search.run_search, "timed", lambda *arguments: calls.append(1) or timed(*arguments))
    tick_by_tick = attacked(40)
    assert len(calls) == 10
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_array_equal(attacked(40), tick_by_tick)
    assert len(calls) == 2
