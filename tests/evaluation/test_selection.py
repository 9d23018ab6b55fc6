"""Luck on a few noise samples must neither spare an image its attack nor choose its worst case."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from tests import support
from tests.evaluation import linear
from tests.evaluation.linear import robust
from tests.evaluation.test_staged import reddish

pytestmark = pytest.mark.usefixtures("without_checks")
X = support.images(400)
LABELS = linear.distances(X, classes=2)[0]
DEVIATION = 0.4


def assert_optimal(result, budgets):
    """The closed form's accuracy of the attacked images themselves, so that the one scoring draw plays no part."""
    difference = linear.WEIGHTS[:, 0] - linear.WEIGHTS[:, 1]
    for budget, images in zip(budgets, result.attacked.values(), strict=True):
        margins = np.where(LABELS, -1, 1) * ((images - 0.5).reshape(len(X), -1) @ difference)
        reached = jax.scipy.stats.norm.cdf(margins / (DEVIATION * np.linalg.norm(difference))).mean()
        assert float(reached) == pytest.approx(linear.accuracy_under_noise(X, DEVIATION, budget).mean(), abs=0.006)


@pytest.mark.parametrize(
    ("attack", "budgets"),
    [
        ("apgd-ce", [0.08]),
        ("pgd", [0.02, 0.05, 0.08]),
        pytest.param("apgd-ce", [0.02, 0.05, 0.08], marks=pytest.mark.slow),
        pytest.param("auto", [0.02, 0.05, 0.08], marks=pytest.mark.slow),
        pytest.param("staged", [0.02, 0.05, 0.08], marks=pytest.mark.slow),
    ],
)
def test_one_scoring_draw_leaves_the_attack_as_strong(attack, budgets):
    options = {"attack": attack, "budget": budgets, "iterations": 20, "eot": 4, "draws": 1, "batch": 64}
    assert_optimal(jaxpure.evaluate(linear.gaussian(DEVIATION), linear.two_logits, X, LABELS, **options), budgets)


@pytest.mark.parametrize("attack", ["pgd", pytest.param("staged", marks=pytest.mark.slow)])
def test_a_larger_budget_goes_on_from_the_smaller_ones_image(attack):
    options = {"attack": attack, "budget": [0.01, 0.03], "iterations": 1, "step": 0.004}
    attacked = jaxpure.evaluate(None, support.logits, reddish([0.3]), [0], **options).attacked.values()
    assert [abs(images - reddish([0.3])).max() for images in attacked] == pytest.approx([0.004, 0.008], abs=1e-6)


def coin(keys, x):
    """Every image is right on half of its draws, but on other draws than any other image: red decides which."""
    phase = jax.vmap(jax.random.uniform)(keys) + 100 * x[:, 0, 0, 0]
    return jnp.where((phase % 1 < 0.5)[:, None, None, None], jnp.array([1.0, 0, 0]), jnp.array([0, 1.0, 0])) + 0 * x


GREY = np.full((400, 2, 2, 3), 0.5, np.float32)
SHIFTED = {f"shift{number}": GREY + 0.0025 * number for number in range(4)}


def test_the_worst_case_of_equal_attacks_is_no_lower_than_they_are():
    """The lowest of the four scores on the one draw would be 0."""
    result = jaxpure.evaluate(coin, support.logits, GREY, [0] * 400, attacked=SHIFTED, draws=1, batch=400)
    assert robust(result) == pytest.approx([0.5] * 5, abs=3 * 0.5 / 400**0.5)


def test_attacks_that_join_a_folder_one_by_one_give_the_same_worst_case(tmp_path):
    def two_classes(x):
        return support.logits(x)[:, :2]

    def run(out, attacked):
        settings = {"purifier": coin, "classifier": two_classes, "data": (GREY, [0] * 400), "batch": 400}
        return jaxpure.run("evaluate", tmp_path / out, **settings, attacked=attacked, draws=1)

    names = ["shift0", "shift2"]
    assert "evaluate_ratings" not in run("grown", {"shift0": SHIFTED["shift0"]}).record_names
    grown, whole = run("grown", {"shift2": SHIFTED["shift2"]}), run("whole", {name: SHIFTED[name] for name in names})
    grown, whole = (run.table("evaluate_paper").set_index("attack").robust.to_dict() for run in (grown, whole))
    assert grown == whole
    assert grown["worst-case"] > 0.4


def test_the_worst_case_takes_each_images_stronger_attack():
    x, blue = reddish([0.05] * 40), np.float32([-0.1, 0, 0.1])
    halves = {f"half{side}": x + blue * (np.arange(40) % 2 == side)[:, None, None, None] for side in (0, 1)}
    result = jaxpure.evaluate(linear.gaussian(0.05), support.logits, x, [0] * 40, attacked=halves, budget=0.1)
    assert robust(result) == [0.5, 0.5, 0]


def test_the_table_states_the_draws_that_were_made():
    purifiers = {"none": None, "noisy": support.noisy}
    result = jaxpure.evaluate(purifiers, support.logits, reddish([0.1]), [0], attack="pgd", iterations=1, draws=7)
    assert result.table.groupby("purifier").draws.first().to_dict() == {"none": 1, "noisy": 7}
