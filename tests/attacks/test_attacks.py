import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog, minimize

import jaxpure
from jaxpure.attacks import search
from jaxpure.attacks.apgd import windows
from jaxpure.attacks.fab import move_to_plane
from jaxpure.attacks.losses import objective
from jaxpure.attacks.pgd import PGD
from jaxpure.attacks.square import sides
from tests import support
from tests.support import N, curved_logits

pytestmark = pytest.mark.usefixtures("without_checks")
X = support.images(32)
LABELS = np.asarray(curved_logits(X).argmax(-1))
WEIGHTS = np.random.default_rng(2).normal(size=(N, 5)).astype(np.float32)


def linear(x):
    return (x - 0.5).reshape(len(x), -1) @ WEIGHTS


def robust(result, scoring="mean"):
    return result.table.query("scoring == @scoring").set_index("attack").robust


@pytest.mark.parametrize(("norm", "budget"), [("linf", 0.03), ("l2", 0.3)])
def test_pgd_follows_foolbox(norm, budget):
    import foolbox

    model = foolbox.JAXModel(curved_logits, bounds=(0, 1))
    for steps in (1, 3, 12):
        kind = foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD
        peer = kind(abs_stepsize=budget / 4, steps=steps, random_start=False)
        theirs = peer.run(model, jnp.asarray(X), jnp.asarray(LABELS), epsilon=budget)
        ours = jaxpure.evaluate(
            None, curved_logits, X, LABELS, attack="pgd", norm=norm, budget=budget, iterations=steps
        )
        np.testing.assert_allclose(ours.attacked["none", "pgd", "exact"], theirs, atol=1e-5)


AUTOATTACKS = ["apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square", "autoattack"]


@pytest.mark.parametrize(
    ("norm", "dual", "attacks"),
    [
        ("linf", 1, ["apgd-t"]),
        pytest.param("linf", 1, AUTOATTACKS, marks=pytest.mark.slow),
        pytest.param("l2", 2, AUTOATTACKS, marks=pytest.mark.slow),
    ],
    ids=["apgd-t", "linf", "l2"],
)
def test_attacks_find_what_a_linear_classifier_allows(norm, dual, attacks):
    """The distance to each boundary has a closed form, and the budget is its median."""
    logits = linear(X)
    labels, gaps = logits.argmax(1), logits.max(1, keepdims=True) - logits
    lengths = np.linalg.norm(WEIGHTS.T[labels][:, None] - WEIGHTS.T, dual, axis=-1)
    distance = np.where(gaps > 0, gaps / np.maximum(lengths, 1e-9), np.inf).min(1)
    budget = float(np.median(distance))
    result = jaxpure.evaluate(None, linear, X, labels, attack=attacks, norm=norm, budget=budget, batch=4)
    # Random search reaches less far under L2: pyautoattack's own ends at 0.43 of the budget on such a classifier.
    slack = {"apgd-ce": 0.7, "apgd-dlr": 0.7, "square": 0.6 if norm == "linf" else 0.4, "fab-t": 0.9}
    for (_, attack, _), images in result.attacked.items():
        broken = linear(images).argmax(1) != labels
        assert (
            np.linalg.norm((images - X).reshape(32, -1), np.inf if norm == "linf" else 2, axis=1).max() < budget + 1e-6
        )
        assert broken[distance < slack.get(attack, 0.99) * budget].all(), attack
        assert not broken[distance > budget].any()
        assert robust(result)[attack] == 1 - broken.mean()


@pytest.mark.slow
def test_a_suite_skips_broken_images_and_compiles_few_shapes(monkeypatch):
    calls, timed = [], search.run_search.timed

    def watched(view, attack, ticks, state):
        calls.append((type(attack).__name__, state.clean))
        return timed(view, attack, ticks, state)

    monkeypatch.setattr(search.run_search, "timed", watched)
    labels, attacks = linear(X).argmax(1), {"attack": "autoattack", "iterations": 5, "budget": 0.007, "batch": 4}
    result = jaxpure.evaluate(None, linear, X, labels, **attacks)
    unbroken = linear(result.attacked["none", "autoattack", "exact"]).argmax(1) == labels
    assert 4 < unbroken.sum() < 28
    assert {x.tobytes() for name, batch in calls if name == "Square" for x in batch} == {
        x.tobytes() for x in X[unbroken]
    }
    assert {len(batch) for _, batch in calls} <= {1, 4}


def test_schedules_and_losses_are_the_published_ones():
    assert list(np.flatnonzero(windows(100))) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert list(sides(32, 32, "linf")[:4]) == [29, 20, 14, 10]
    logits, label, target = jnp.array([[5.0, 3, 2, 0, -1]]), jnp.array([0]), jnp.array([2])
    assert [float(objective(loss, logits, label, target)[0]) for loss in (1, 2)] == pytest.approx([-2 / 3, -3 / 4])


def test_fabs_projection_is_the_optimum():
    rng = np.random.default_rng(0)
    point, normal = rng.random(12), rng.normal(size=12)
    gap, box = 0.7 * np.abs(normal) @ np.where(normal > 0, 1 - point, point), np.c_[-point, 1 - point]
    ours = {
        norm: np.ravel(
            move_to_plane(*(jnp.float32(v.reshape(1, 2, 2, 3)) for v in (point, normal)), jnp.array([gap]), norm)
        )
        for norm in ("linf", "l2")
    }
    below = np.c_[np.r_[np.eye(12), -np.eye(12)], -np.ones(24)]
    least = linprog(np.eye(13)[12], below, np.zeros(24), [[*normal, 0]], [gap], [*box, (0, None)]).fun
    on_plane = {"type": "eq", "fun": lambda d: normal @ d - gap}
    assert (np.abs(ours["linf"]).max(), normal @ ours["linf"]) == pytest.approx((least, gap), rel=1e-5)
    np.testing.assert_allclose(
        ours["l2"], minimize(lambda d: d @ d, 0 * point, bounds=box, constraints=on_plane, tol=1e-12).x, atol=1e-4
    )


@pytest.mark.slow
def test_bpda_eot_keeps_only_what_fresh_copies_confirm():
    """Two noisy copies often mislead. The noiseless margin says which images can really be broken."""
    margins = np.repeat(np.float32([0.02, 0.08]), 16)
    x = 0.5 + margins[:, None, None, None] * np.float32([1, 0, 0]) * np.ones_like(X)
    result = jaxpure.evaluate(
        support.noisy, support.logits, x, np.zeros(32, int), attack="bpda-eot", eot=2, budget=0.025
    )
    assert set(result.table.gradient) == {"bpda"}
    assert result.curve.in_loop_accuracy.iloc[-1] == 0.5
    shifts = np.abs(result.attacked["purifier", "bpda-eot", "bpda"] - x).max((1, 2, 3))
    np.testing.assert_allclose(shifts[16:], 0.025, atol=1e-6)  # They went on to the last iterate.


def test_diffattacks_loss_is_the_gap_to_the_noised_input():
    """With no score, a deterministic chain from level t only rescales its start, which gives the gap a closed form."""
    from jaxpure.diffusion.noise import Stream, normal
    from jaxpure.diffusion.schedule import ALPHA_BAR

    purify, keys = (
        jaxpure.diffusion_purifier(lambda x, s: 0 * x, 60, sampler="ddim", stride=20),
        jaxpure.image_keys(0, [0]),
    )
    top, levels = ALPHA_BAR[60], ALPHA_BAR[np.array([60, 40, 20])]
    share = np.mean((np.sqrt(levels * (1 - top) / top) - np.sqrt(1 - levels)) ** 2)
    expected = share * np.square(normal(keys, Stream.FORWARD, 60, X[:1])).mean()
    assert float(purify.with_deviation(keys, X[:1])[1][0]) == pytest.approx(expected, rel=1e-4)


def test_the_evaluator_holds_a_search_to_the_budget(monkeypatch):
    monkeypatch.setattr(PGD, "candidates", lambda self, state: [np.where(state.clean > 0.5, 9, np.nan)])
    x = np.clip(2 * X - 0.5, 0, 1)
    attacked = jaxpure.evaluate(None, curved_logits, x, LABELS, attack="pgd", budget=0.1, iterations=1).attacked
    np.testing.assert_allclose(
        attacked["none", "pgd", "exact"], np.where(x > 0.5, np.minimum(x + 0.1, 1), x), atol=1e-6
    )


def test_scoring_uses_noise_that_no_attack_or_selection_saw(monkeypatch):
    from jaxpure.evaluation.judge import Judge

    seen, score = [set()], Judge.score

    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class Watched:
        random = True

        def __call__(self, keys, x):
            jax.debug.callback(lambda data: seen[-1].update(map(tuple, data.tolist())), jax.random.key_data(keys))
            return support.noisy(keys, x)

    def scoring(*arguments):
        jax.effects_barrier()
        seen.append(set())
        return score(*arguments)

    monkeypatch.setattr(Judge, "score", scoring)
    jaxpure.evaluate(Watched(), curved_logits, X[:3], LABELS[:3], attack="apgd-ce", iterations=4, eot=2, draws=7)
    jax.effects_barrier()
    attacking, scored = seen
    assert len(scored) == 3 * 7
    assert len(attacking) >= 3 * (16 + 5 * 2)  # The selection's first samples, and each iterate's.
    assert not attacking & scored
