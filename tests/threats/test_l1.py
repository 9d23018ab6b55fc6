import jax
import numpy as np
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack
from scipy.optimize import minimize

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.search import first_state, take_step
from jaxpure.attacks.settings import AttackSettings
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.baselines import Identity
from jaxpure.threats.l1 import project_on_l1
from tests import support
from tests.evaluation import linear

pytestmark = pytest.mark.usefixtures("without_checks")
X = np.clip(2 * linear.X - 0.5, 0, 1)
LABELS = linear.two_logits(X).argmax(1)


def lowest_margins(budget):
    """The optimum on `two_logits` fills the values to the box in the order of their weights, within the budget."""
    weights = np.outer(1 - 2 * LABELS, linear.WEIGHTS[:, 0] - linear.WEIGHTS[:, 1])
    flat, order = X.reshape(len(X), -1), np.argsort(-np.abs(weights[0]))
    room = np.where(weights > 0, flat, 1 - flat)[:, order]
    spent = np.diff(np.minimum(room.cumsum(1), budget), prepend=0)
    return margins(X) - spent @ np.abs(weights[0])[order]


def margins(images):
    return (1 - 2 * LABELS) * (linear.two_logits(images) @ [1, -1])


def test_the_projection_is_the_nearest_point_of_the_ball_and_the_box():
    rng = np.random.default_rng(0)
    clean, change = rng.random(12), rng.normal(size=12)
    room = np.where(change > 0, 1 - clean, clean)
    within = {"type": "ineq", "fun": lambda size: 1.5 - size.sum()}
    best = minimize(
        lambda size: np.square(size - abs(change)).sum(),
        0 * room,
        bounds=np.c_[0 * room, room],
        constraints=within,
        tol=1e-12,
    ).x
    ours = project_on_l1(*(np.float32(each).reshape(1, 2, 2, 3) for each in (clean, clean + change)), 1.5)
    assert np.isclose(best, room).any() and np.isclose(best, 0).any()
    np.testing.assert_allclose(ours.ravel(), clean + np.sign(change) * best, atol=1e-5)


def test_pgd_reaches_the_optimum_of_a_linear_classifier():
    (images,) = jaxpure.evaluate(None, linear.two_logits, X, LABELS, attack="pgd", norm="l1").attacked.values()
    np.testing.assert_allclose(np.abs(images - X).sum((1, 2, 3)), 12, rtol=1e-5)
    np.testing.assert_allclose(margins(images), lowest_margins(12), rtol=2e-3)


@pytest.mark.parametrize(("attack", "reach"), [("apgd-ce", 0.9), pytest.param("auto", 0.98, marks=pytest.mark.slow)])
def test_an_attack_breaks_what_the_optimum_breaks(attack, reach):
    result = jaxpure.evaluate(None, linear.two_logits, X, LABELS, attack=attack, norm="l1", budget=1.5)
    broken = margins(*result.attacked.values()) < 0
    assert 3 < broken.sum() < 13
    assert broken[lowest_margins(reach * 1.5) < 0].all() and not broken[lowest_margins(1.5) > 0].any()


def test_a_sign_step_moves_a_twentieth_of_the_values():
    result = jaxpure.evaluate(
        None, linear.two_logits, linear.X, LABELS, attack="pgd-sign", norm="l1", step=1, iterations=1
    )
    difference = linear.WEIGHTS[:, 1] - linear.WEIGHTS[:, 0]
    expected = np.sign(difference) * (abs(difference) >= np.sort(abs(difference))[-10]) / 10
    (images,) = result.attacked.values()
    np.testing.assert_allclose((images - linear.X).reshape(16, -1), np.outer(1 - 2 * LABELS, expected), atol=1e-6)


def test_apgd_follows_pyautoattack_through_its_three_phases(monkeypatch):
    """Iterate by iterate, from the same start and in float64, on a classifier that is curved enough to overshoot."""
    x, iterations, budget, seen = X.astype(float), 70, 1.0, []
    first, second = (np.random.default_rng(3).normal(size=shape) for shape in ((support.N, 16), (16, 5)))

    def logits(x, library=jax.numpy):
        return library.sin(x.reshape(len(x), -1) @ library.asarray(first)) @ library.asarray(second)

    def model(x):
        seen.append(x.detach().numpy().copy())
        return logits(x, torch)

    settings = AttackSettings(norm="l1", budget=budget, iterations=iterations)
    search = ATTACKS["apgd-ce"].stages(settings, 5, 1, random=False, view=GRADIENTS["classifier"].view)[0].search
    with jax.enable_x64():
        labels = np.asarray(logits(x)).argmax(1)
        states = [first_state(search, jaxpure.image_keys(0, np.arange(len(x))), x, labels, labels)]
        while not states[-1].finished.all():
            states.append(jax.jit(take_step)(Defence(Identity(), as_pytree(logits)), search, states[-1]))
        ours, best = np.stack([state.memory.z for state in states[:-1]]), np.asarray(states[-1].memory.best)

    peer = APGDAttack(model, norm="L1", eps=budget, device="cpu")
    peer.init_hyperparam(torch.tensor(x))
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor(ours[0] - x))
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # Its projection casts to float32.
    torch.set_default_dtype(torch.float64)
    try:
        their_best = peer.decr_eps_pgd(torch.tensor(x), torch.tensor(labels), [3, 2, 1], [21, 21, 28])[0].detach()
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(ours, np.stack(seen), atol=1e-7)
    np.testing.assert_allclose(best, their_best, atol=1e-7)
