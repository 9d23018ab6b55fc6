import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxpure
from jaxpure.errors import InputError, RunError
from jaxpure.evaluation.image_scores import scores
from jaxpure.protocols import NetworkCalls
from jaxpure.purifiers.cost import modelled_ratio
from tests import support

pytestmark = pytest.mark.usefixtures("without_checks")
X = 0.5 + np.float32([0.02, 0, 0]) * np.ones((8, 8, 8, 3), np.float32)
LABELS = np.zeros(8, int)


def test_the_three_scorings():
    scored = scores(np.array([[1, 1, 1, 1], [1, 0, 0, 1], [2, 1, 1, 2], [1, 1, 1, 0]]), np.ones(4, int))
    assert {name: list(values) for name, values in scored.items()} == {
        "mean": [1, 0.5, 0.5, 0.75],
        "majority": [1, 0, 1, 1],
        "worst": [1, 0, 0, 0],
    }


def test_accuracy_under_gaussian_noise_has_its_closed_form():
    """The gap between two channels' means is normal, and the attack lowers it by twice the budget."""
    x, deviation = np.repeat(X[:1] + np.float32([0.03, 0, 0]), 400, axis=0), 0.2 * (2 / 64) ** 0.5
    result = jaxpure.evaluate(
        support.noisy,
        lambda x: support.logits(x)[:, :2],
        x,
        np.zeros(400, int),
        attack="pgd",
        budget=0.01,
        iterations=8,
        eot=2,
        draws=5,
    )
    table = result.table.set_index("scoring")
    for side, gap in (("clean", 0.05), ("robust", 0.03)):
        p = stats.norm.cdf(gap / deviation)
        expected = {"mean": p, "majority": stats.binom.sf(2, 5, p), "worst": p**5}
        for scoring, value in expected.items():
            row, trials = table.loc[scoring], 400 * 5 if scoring == "mean" else 400
            low, high = stats.binom.interval(0.999, trials, value)
            assert low <= round(row[side] * trials) <= high
            assert row[f"{side}_low"] < row[side] < row[f"{side}_high"] or row[side] == 1


@pytest.mark.slow
def test_every_gradient_mode_in_one_table():
    purifiers = {"none": None, "chain": jaxpure.diffusion_purifier(lambda x, s: -jnp.tanh(4 * x), 10)}
    modes = ["classifier", "bpda", "exact", "surrogate", "adjoint"]
    result = jaxpure.evaluate(
        purifiers, support.logits, X, LABELS, gradient=modes, iterations=4, eot=2, draws=3, batch=16
    )
    table = result.table.query("scoring == 'mean'").set_index(["purifier", "gradient"])
    assert list(table.loc["chain"].index) == [*modes, "all"]
    assert table.robust.max() == 0 < table.clean.min()
    assert 0 < result.adjoint.error[0] < 0.01
    calls = result.cost.query("purifier == 'chain'").set_index("gradient")
    assert set(calls.defence_calls) == {10}
    assert list(calls.attack_calls) == [0, 4 * 2 * 10, 4 * 2 * 20, 4 * 2 * 4, 4 * 2 * 30]
    large_chain = types.SimpleNamespace(network_calls=[NetworkCalls(100, 10**8, 100)])
    assert modelled_ratio(large_chain, 1, 20) == pytest.approx(132.88, abs=0.005)


def rounding(keys, x):
    return jnp.round(x * 255) / 255


@pytest.mark.parametrize(
    ("purifier", "logits", "options", "message"),
    [
        (rounding, support.logits, {}, "gradients were zero"),
        (lambda keys, x: x + jnp.sqrt(0 * x), support.logits, {}, "gradients were not finite"),
        (
            rounding,
            support.logits,
            {"attack": ["pgd", "square"], "iterations": 200},
            "100.0% under the strongest white-box attack",
        ),
        (None, lambda x: jax.nn.softmax(support.logits(x)), {}, "return probabilities"),
        (lambda keys, x: 2 * x, support.logits, {}, "outside [0, 1]"),
        (None, lambda x: support.logits(x)[:, :2], {"attack": "apgd-dlr"}, "needs at least 3 classes"),
    ],
)
def test_a_false_result_gets_its_warning(purifier, logits, options, message):
    warnings = jaxpure.evaluate(purifier, logits, X, LABELS, **{"attack": "pgd", "iterations": 4} | options).warnings
    assert any(message in warning for warning in warnings), warnings


def test_a_sound_result_gets_no_warning():
    assert jaxpure.evaluate(rounding, support.logits, X, LABELS, gradient="bpda", iterations=4).warnings == []


def test_the_worst_case_is_taken_image_by_image():
    """The purifier reverses every gradient and the classifier those of dark images, so each mode breaks half."""

    def logits(x):
        return support.logits(jnp.where(x.mean((1, 2, 3), keepdims=True) < 0.4, 2 * jax.lax.stop_gradient(x) - x, x))

    def reversing(keys, x):
        return 2 * jax.lax.stop_gradient(x) - x

    x = X - 0.3 * (np.arange(8) % 2)[:, None, None, None]
    table = jaxpure.evaluate(reversing, logits, x, LABELS, gradient=["exact", "bpda"], iterations=4).table
    assert list(table.query("scoring == 'mean'").robust) == [0.5, 0.5, 0]


def test_a_non_finite_state_names_its_image_and_step():
    with pytest.raises(RunError, match="Image 0 has values that are not finite after the diffusion step from t = 7"):
        jaxpure.evaluate(
            jaxpure.diffusion_purifier(support.exploding, 10), support.logits, X, LABELS, gradient="classifier"
        )


@pytest.mark.parametrize(
    ("purifier", "options", "message"),
    [
        (lambda keys, x: x[:, :4], {}, r"of shape \(5, 8, 8, 3\)"),
        (lambda keys, x: np.asarray(x), {}, "cannot be traced"),
        (rounding, {"gradient": "adjoint"}, "applies only to diffusion chains"),
        (None, {"attack": "apdg-ce"}, "Did you mean 'apgd-ce'"),
        (None, {"budget": 8}, "8/255"),
    ],
)
def test_mistakes_are_named(purifier, options, message):
    with pytest.raises(InputError, match=message):
        jaxpure.evaluate(purifier, support.logits, X, LABELS, **options)
