import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.search import first_state, take_step
from jaxpure.attacks.settings import AttackSettings
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.baselines import Identity
from tests import support

ITERATIONS = 40
X = np.clip(2 * support.images(16).astype(float) - 0.5, 0, 1)
FIRST, SECOND = (np.random.default_rng(3).normal(size=shape) for shape in ((support.N, 16), (16, 5)))


def logits(x, library=jnp):
    """So curved that long steps overshoot, and the step size has to be halved."""
    return library.sin(x.reshape(len(x), -1) @ library.asarray(FIRST)) @ library.asarray(SECOND)


def peers_run(attack, norm, budget, start, labels, targets):
    """Every image that pyautoattack evaluates, and its two results."""
    seen = []

    def model(x):
        seen.append(x.detach().numpy().copy())
        return logits(x, torch)

    options = {"n_iter": ITERATIONS, "norm": norm.capitalize(), "eps": budget, "device": "cpu"}
    peer = (
        APGDAttack_targeted(model, **options) if attack == "apgd-t" else APGDAttack(model, loss=attack[5:], **options)
    )
    x, peer.y_target = torch.tensor(X), torch.tensor(targets)
    peer.init_hyperparam(x)
    torch.set_default_dtype(torch.float64)  # It keeps its losses and step sizes in the default type.
    try:
        best, _, _, wrong = peer.attack_single_run(x, torch.tensor(labels), x_init=torch.tensor(start))
    finally:
        torch.set_default_dtype(torch.float32)
    return np.stack(seen), wrong.detach().numpy(), best.detach().numpy()


@pytest.mark.parametrize(("norm", "budget"), [("linf", 0.01), ("l2", 0.06)])
@pytest.mark.parametrize("attack", ["apgd-ce", "apgd-dlr", "apgd-t"])
def test_apgd_follows_pyautoattack(attack, norm, budget):
    """Iterate by iterate. Both run in float64, so that rounding decides no comparison."""
    settings = AttackSettings(norm=norm, budget=budget, iterations=ITERATIONS)
    search = ATTACKS[attack].stages(settings, 5, 1, random=False, view=GRADIENTS["classifier"].view)[0].search
    with jax.enable_x64():
        targets, labels = np.argsort(logits(X), axis=1)[:, -2:].T
        states = [first_state(search, jaxpure.image_keys(0, np.arange(len(X))), X, labels, targets)]
        for _ in range(ITERATIONS + 1):
            states.append(jax.jit(take_step)(Defence(Identity(), as_pytree(logits)), search, states[-1]))
        ours, last = np.stack([state.memory.z for state in states[:-1]]), jax.device_get(states[-1])
    theirs, their_wrong, their_best = peers_run(attack, norm, budget, ours[0], labels, targets)

    # Where the label ranks third the DLR loss is flat, and the 1e-12 that the peer adds to an L2 norm sets its step.
    meets_flat_loss = np.any([np.argsort(logits(z, np), axis=1)[:, -3] == labels for z in ours], axis=0)
    compared = ~meets_flat_loss if (attack, norm) == ("apgd-dlr", "l2") else np.ones(len(X), bool)
    (wrong, best), broken = search.candidates(last), compared & (last.memory.least_right == 0)
    assert compared.sum() >= 10 and broken.any()
    assert len(set(last.memory.size[compared])) > 1  # The images did not all halve at the same checkpoints.
    np.testing.assert_allclose(ours[:, compared], theirs[:, compared], atol=1e-7)
    np.testing.assert_allclose(best[compared], their_best[compared], atol=1e-7)
    np.testing.assert_allclose(wrong[broken], their_wrong[broken], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("attack", "last_draw"), [("apgd-ce", False), ("apgd-ce", True), ("diffattack", False)])
def test_the_loss_that_is_followed_on_a_random_defence(attack, last_draw):
    purify, x, labels = jaxpure.diffusion_purifier(support.score, 50, stride=25), support.images(2), np.array([0, 1])
    stages = ATTACKS[attack].stages(AttackSettings(eot=3, last_draw=last_draw), 3, 3, random=True)
    search, keys = stages[0].search, jaxpure.image_keys(0, [0, 1])
    state = first_state(search, keys, x, labels, labels)
    found = jax.jit(search.step)(Defence(purify, as_pytree(support.logits)), keys, state).memory.best_loss

    losses = []
    for draw in range(3):
        purified, deviation = purify.with_deviation(addressed(keys, Stream.ATTACK, draw), state.memory.z)
        cross_entropy = -jax.nn.log_softmax(support.logits(purified))[np.arange(2), labels]
        losses.append(cross_entropy + deviation if attack == "diffattack" else cross_entropy)
    np.testing.assert_allclose(found, losses[-1] if last_draw else np.mean(losses, axis=0), rtol=1e-5)
