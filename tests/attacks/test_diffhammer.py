import jax
import numpy as np
import pytest
from scipy import special

import jaxpure
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.diffhammer import grafted_gradient
from jaxpure.attacks.losses import cross_entropy, margin_loss
from jaxpure.attacks.search import first_state
from jaxpure.attacks.settings import AttackSettings
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import as_pytree
from jaxpure.threats.norms import threat_model
from tests import support
from tests.evaluation import linear

X, LABELS, KEYS = support.images(3), np.array([0, 1, 0]), jaxpure.image_keys(0, np.arange(3))
MATRIX = np.random.default_rng(0).normal(size=(support.N, support.N)).astype(np.float32) / support.N**0.5
LINF = threat_model("linf", 0.03)


def grafted(defence, count, loss, threat=LINF):
    return jax.jit(lambda x: grafted_gradient(defence, KEYS, x, Draws(count, 1), loss, threat))(X)


@pytest.mark.parametrize("members", [1, 2])
def test_one_sample_gives_the_exact_gradient(members):
    purify = jaxpure.diffusion_purifier(support.score, 50, stride=25)
    defence = Defence(purify, as_pytree(support.logits), members=members)

    def loss(x):
        return cross_entropy(defence(addressed(KEYS, Stream.ATTACK, 0), x), LABELS).sum()

    found, exact = grafted(defence, 1, lambda logits: cross_entropy(logits, LABELS)).mean, jax.jit(jax.grad(loss))(X)
    np.testing.assert_allclose(found, exact, atol=1e-5 * np.abs(exact).max())


def test_an_affine_purifier_gives_the_eot_gradient():
    """Every sample of a linear margin has the gradient A (w₁ - w₀), whatever its weight is."""

    def affine(keys, x):
        return linear.gaussian(0.3)(keys, (x.reshape(len(x), -1) @ MATRIX).reshape(x.shape))

    found = grafted(Defence(as_pytree(affine), as_pytree(linear.two_logits)), 6, lambda f: margin_loss(f, LABELS))
    toward_one = MATRIX @ (linear.WEIGHTS[:, 1] - linear.WEIGHTS[:, 0])
    np.testing.assert_allclose(found.mean.reshape(3, -1), np.outer([1, -1, 1], toward_one), atol=1e-4)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_choice_and_the_weights_follow_the_formulas(norm):
    """The purifier multiplies by its noise, so that each sample has a diagonal Jacobian of its own."""
    weights, budget, count = linear.WEIGHTS / 100, 2.0, 5

    def factors(keys):
        return jax.vmap(lambda key: 1 + 3 * jax.random.normal(key, X.shape[1:]))(keys)

    defence = Defence(
        as_pytree(lambda keys, x: factors(keys) * x), as_pytree(lambda x: x.reshape(len(x), -1) @ weights)
    )
    found = grafted(defence, count, lambda f: cross_entropy(f, LABELS), threat_model(norm, budget)).mean

    jacobians = np.stack([factors(addressed(KEYS, Stream.ATTACK, i)).reshape(3, -1) for i in range(count)], 1)
    choices = []
    for image, label, jacobian, ours in zip(X, LABELS, jacobians, found, strict=True):
        probabilities = special.softmax(jacobian * image.ravel() @ weights, 1)
        losses, gradients = -np.log(probabilities[:, label]), (probabilities - np.eye(5)[label]) @ weights.T
        directions = np.sign(gradients) if norm == "linf" else gradients / np.linalg.norm(gradients, axis=1)[:, None]
        gains = directions @ gradients.T
        choices.append(chosen := np.argmax(np.asarray(jax.nn.elu(losses + budget * gains)).sum(1)))
        mean = np.average(gradients, 0, special.expit(5 * (losses + gains[chosen])))
        np.testing.assert_allclose(ours.ravel(), jacobian[chosen] * mean, rtol=1e-3, atol=1e-6)
    assert len(set(choices)) > 1


def test_the_step_follows_the_running_average():
    search = ATTACKS["diffhammer"].stages(AttackSettings(eot=2), 2, 1, random=True)[0].search
    state = first_state(search, KEYS, X, LABELS, LABELS)
    before = np.random.default_rng(1).normal(size=X.shape).astype(np.float32)
    state = state._replace(iteration=np.full(3, 3), memory=state.memory._replace(average=before))
    defence = Defence(as_pytree(linear.gaussian(0.1)), as_pytree(linear.two_logits))
    result = jax.jit(search.step)(defence, KEYS, state)
    np.testing.assert_allclose(result.memory.average, (result.gradient + before) / 2, atol=1e-6)
    moved = np.sign(result.memory.z - state.memory.z)
    assert (moved == np.sign(result.memory.average))[moved != 0].all() and (moved != np.sign(result.gradient)).any()


def test_later_runs_leave_out_the_images_that_most_samples_misclassify(without_checks):
    labels, distances = linear.distances(linear.X, classes=2)
    budget, purify = float(np.median(distances)), linear.gaussian(0.01)
    settings = {"iterations": 4, "eot": 8, "budget": budget, "draws": 400}
    result = jaxpure.evaluate(purify, linear.two_logits, linear.X, labels, attack="diffhammer", **settings)
    optimum = linear.accuracy_under_noise(linear.X, 0.01, budget)
    assert linear.robust(result) == [pytest.approx(optimum.mean(), abs=0.02)]
    # Each run evaluates 5 iterates on 8 samples, and passes the classifier both ways.
    later_runs = result.cost.classifier_calls.item() / (5 * 8 * 2) - 1
    assert 2 * (optimum > 0.9).mean() <= later_runs <= 2 * (optimum > 0.1).mean() < 2


def test_an_iteration_costs_the_samples_plus_three_chains(without_checks):
    purify = jaxpure.diffusion_purifier(support.score, 99, stride=3)  # Too many steps to keep their activations.
    attack = "diffhammer-margin:iterations=2:eot=4"
    result = jaxpure.evaluate(purify, support.logits, X[:1], LABELS[:1], attack=attack, draws=1)
    assert result.cost.attack_calls.item() == 3 * (4 + 3) * 33
