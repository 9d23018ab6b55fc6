import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.errors import InputError
from tests import support
from tests.evaluation import linear
from tests.support import flags

X, (LABELS, _) = linear.X, linear.distances(linear.X, classes=2)
KEYS = addressed(jaxpure.image_keys(0, np.arange(len(X))), Stream.SCORING, 0)
NOISY, BUDGET = linear.gaussian(0.2), 0.015


def optimum(purify):
    """The robust accuracy of `two_logits` behind additive noise that the attacker knows."""
    margins = (1 - 2 * LABELS) * (np.asarray(linear.two_logits(purify(KEYS, X))) @ [1, -1])
    return (margins > BUDGET * np.abs(linear.WEIGHTS[:, 0] - linear.WEIGHTS[:, 1]).sum()).mean()


def test_pgd_follows_foolbox_with_the_keys_fixed(without_checks):
    import foolbox

    purify = jaxpure.diffusion_purifier(support.curved_score, 100, stride=25)
    defended = jax.jit(lambda x: support.curved_logits(purify(KEYS, x)))
    labels = np.asarray(support.curved_logits(X).argmax(1))
    peer = foolbox.attacks.LinfPGD(abs_stepsize=2 / 255, steps=8, random_start=False)
    theirs = peer.run(foolbox.JAXModel(defended, (0, 1)), jnp.asarray(X), jnp.asarray(labels), epsilon=8 / 255)
    result = jaxpure.evaluate(
        purify, support.curved_logits, X, labels, attack="pgd", iterations=8, known_noise=True, batch=4
    )
    np.testing.assert_allclose(*result.attacked.values(), theirs, atol=1e-5)
    row = result.table.iloc[0]
    assert (row.known_noise, row.eot, row.draws, result.resubmission) == (True, 1, 1, None)
    assert [row.clean, row.robust] == [(defended(x).argmax(1) == labels).mean() for x in (X, theirs)]


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "auto", "iterations": 20},
        pytest.param({"attack": "apgd-ce,diffhammer,bpda-eot,staged", "iterations": 20}, marks=pytest.mark.slow),
        pytest.param({"attack": "staged", "iterations": 20, "ensemble": 3}, marks=pytest.mark.slow),
    ],
    ids=["auto", "others", "ensemble"],
)
def test_attacks_reach_the_optimum_under_the_noise_that_scores_them(settings):
    def mean_of_three(keys, x):
        return np.mean([NOISY(addressed(keys, Stream.ENSEMBLE, member), x) for member in range(3)], 0)

    expected = optimum(mean_of_three if "ensemble" in settings else NOISY)
    result = jaxpure.evaluate(NOISY, linear.two_logits, X, LABELS, budget=BUDGET, known_noise=True, **settings)
    assert set(linear.robust(result)) == {expected} and 0 < expected < 1
    assert not result.table.failed_checks.any()


@pytest.mark.slow
def test_the_probes_of_spsa_change_although_the_noise_does_not(without_checks):
    """With the same 128 probes in every iteration, the signs of a quarter of the gradient's values would stay wrong."""
    settings = {"attack": "pgd", "gradient": "spsa", "step": BUDGET / 20, "iterations": 200, "budget": BUDGET}
    result = jaxpure.evaluate(NOISY, linear.two_logits, X[:1], LABELS[:1], known_noise=True, **settings)
    toward = (1 - 2 * LABELS[0]) * (linear.WEIGHTS[:, 1] - linear.WEIGHTS[:, 0])
    (attacked,) = result.attacked.values()
    assert (np.sign(attacked - X[0]).ravel() == np.sign(toward)).mean() > 0.9


def test_a_users_attack_meets_the_known_noise_whatever_keys_it_gives(without_checks):
    seen = []

    def query(logits, keys, x, labels, *, norm, budget):
        seen.append(logits(jax.random.split(jax.random.key(5), len(x)), x))
        return x

    jaxpure.evaluate(NOISY, linear.two_logits, X, LABELS, attack=query, known_noise=True, batch=8)
    np.testing.assert_allclose(np.concatenate(seen), linear.two_logits(NOISY(KEYS, X)), atol=1e-4)
    with pytest.raises(
        InputError, match=r"must call logits on all 16 images .* in their order. It called logits on 1\."
    ):
        jaxpure.evaluate(
            NOISY,
            linear.two_logits,
            X,
            LABELS,
            attack=lambda f, keys, x, y, **_: f(keys[:1], x[:1]),
            known_noise=True,
            batch=16,
        )


@pytest.mark.parametrize("other", [{"attacked": X}, {"protocol": "standard"}])
def test_what_is_scored_on_fresh_noise_is_refused(other):
    with pytest.raises(InputError, match="cannot be combined with --known-noise"):
        jaxpure.evaluate(NOISY, linear.two_logits, X, LABELS, known_noise=True, **other)


def test_known_noise_never_enters_another_worst_case(cli, toy, tmp_path, without_checks):
    shared = flags(toy | {"images": 2, "purifier": "tests.support:noisy", "iterations": 1, "eot": 1, "attack": "pgd"})
    assert cli("evaluate", *shared, "--out", tmp_path / "fresh").status == 0
    mixed = cli("evaluate", *shared, "--known-noise", "--out", tmp_path / "fresh")
    assert mixed.status == 2 and "known_noise" in mixed.err
    assert "L∞ 8/255, known noise" in cli("evaluate", *shared, "--known-noise", "--out", tmp_path / "known").out
    assert cli("report", tmp_path / "known", tmp_path / "fresh", "--out", tmp_path / "both").status == 0
    table = pd.read_csv(tmp_path / "both/evaluate_paper.csv").query("attack == 'worst-case'")
    assert list(zip(table.known_noise, table.draws, strict=True)) == [(False, 10), (True, 1)]
