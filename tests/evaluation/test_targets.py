import foolbox
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from tests import support
from tests.support import curved_logits

pytestmark = pytest.mark.usefixtures("without_checks")
# The label is 0, and class 1 is far nearer than class 2, which a budget above 0.05 reaches.
X = 0.5 + np.float32([0.1, 0.09, 0]) * np.ones((3, 8, 8, 3), np.float32)
QUICK = ("pgd", "apgd-t", "fab-t", "bpda-eot", "staged", "auto")
UNDER_LINF = [name for name in ATTACKS if name not in ("diffattack", "stadv", "low-frequency")]


def test_targeted_pgd_follows_foolbox():
    x, targets = support.images(6), jnp.full(6, 3)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=0.005, steps=5, random_start=False)
    model, criterion = foolbox.JAXModel(curved_logits, (0, 1)), foolbox.TargetedMisclassification(targets)
    expected = attack(model, jnp.asarray(x), criterion, epsilons=0.02)[1]
    result = jaxpure.evaluate(None, curved_logits, x, [0] * 6, attack="pgd", target=3, budget=0.02, iterations=5)
    np.testing.assert_allclose(result.attacked["none", "pgd", "exact"], expected, atol=1e-6)


@pytest.mark.parametrize(
    "attack", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in UNDER_LINF]
)
def test_every_attack_passes_the_nearer_class_and_reaches_its_target(attack):
    options = {"attack": attack, "iterations": 400 if attack == "square" else 8, "budget": [0.04, 0.09], "target": 2}
    result = jaxpure.evaluate(None, support.logits, X, [0, 0, 2], **options)
    assert list(result.table.query("scoring == 'mean'").success) == [0, 1]
    for images in result.attacked.values():
        np.testing.assert_array_equal(images[2], X[2])


def test_success_under_each_scoring():
    def coin(keys, x):
        return jnp.where(support.noisy(keys, 0 * x + 0.5)[:, :1, :1, :1] > 0.6, x[..., ::-1], x)

    table = jaxpure.evaluate(
        coin, support.logits, X, [0, 0, 0], attack="pgd", target=2, budget=0, iterations=1, eot=1, draws=200
    ).table
    assert list(table.success) == pytest.approx([0.31, 0, 1], abs=0.05)
    assert table.success[0] == pytest.approx(1 - table.robust[0])


@pytest.mark.parametrize(("target", "message"), [(3, "numbered from 0 to 2"), (0, "nothing to attack")])
def test_bad_targets(target, message):
    with pytest.raises(jaxpure.InputError, match=message):
        jaxpure.evaluate(None, support.logits, X, [0, 0, 0], target=target)
