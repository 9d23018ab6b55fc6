"""Classifiers with noise of their own, and ensembles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import jaxpure
from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.probabilities import LogProbabilities
from jaxpure.contracts.outputs import takes_keys
from jaxpure.errors import InputError
from jaxpure.models.random_classifier import RandomClassifier
from jaxpure.purifiers.baselines import Identity
from tests import support

pytestmark = pytest.mark.usefixtures("without_checks")

MARGIN, BUDGET, NOISE = 0.03, 0.02, 0.02
X, LABELS = np.full((8, 4, 4, 3), 0.5 + MARGIN, np.float32), np.zeros(8, int)
SIZES = {"budget": BUDGET, "iterations": 6, "eot": 2, "draws": 400}


def normal(keys):
    return jax.vmap(jax.random.normal)(keys)


def brightness(x):
    """Class 0 wins if the image is brighter than one half."""
    return jnp.stack([x.mean((1, 2, 3)) - 0.5, jnp.zeros(len(x))], 1)


def shifted(keys, x):
    return x + NOISE * normal(keys)[:, None, None, None]


def noisy_logits(keys, x):
    return brightness(shifted(keys, x))


class Noisy(torch.nn.Module):
    def forward(self, x):
        margin = x.mean((1, 2, 3)) - 0.5 + NOISE * torch.randn(len(x))
        return torch.stack([margin, 0 * margin], 1)


def assert_closed_form(row, deviation):
    """The strongest attack lowers the margin by the budget, and the noise is added to what is left."""
    expected = norm.cdf(np.array([MARGIN, MARGIN - BUDGET]) / deviation)
    standard_error = np.sqrt(expected * (1 - expected) / (len(X) * row.draws))
    assert (abs([row.clean, row.robust] - expected) <= 4 * standard_error).all(), (row, expected)


def mean_row(result):
    return result.table.query("scoring == 'mean'").iloc[0]


@pytest.mark.parametrize(
    ("load", "attack"),
    [
        (lambda: noisy_logits, "pgd"),
        (lambda: jaxpure.load_classifier(Noisy()), "pgd"),
        pytest.param(lambda: jaxpure.load_classifier(Noisy(), in_torch=True), "pgd", marks=pytest.mark.slow),
        *(
            pytest.param(lambda: noisy_logits, attack, marks=pytest.mark.slow)
            for attack in ("auto", "staged", "apgd-ce")
        ),
    ],
)
def test_a_random_classifier_is_attacked_with_eot_and_scored_on_fresh_noise(load, attack):
    row = mean_row(jaxpure.evaluate(None, load(), X, LABELS, attack=attack, **SIZES))
    assert (row.eot, row.draws) == (2, 400)
    assert_closed_form(row, NOISE)


def test_its_noise_is_independent_of_the_purifiers_and_an_attack_on_it_alone_takes_eot():
    row = mean_row(jaxpure.evaluate(shifted, noisy_logits, X, LABELS, gradient="classifier", **SIZES))
    assert row.eot == 2
    assert_closed_form(row, NOISE * 2**0.5)


@pytest.mark.parametrize(
    ("purify", "logits", "settings"),
    [
        (shifted, brightness, {"attack": "pgd"}),
        pytest.param(None, noisy_logits, {"attack": "auto"}, marks=pytest.mark.slow),
        pytest.param(shifted, brightness, {"gradient": "spsa"}, marks=pytest.mark.slow),
    ],
)
def test_an_ensemble_divides_the_noise_by_the_root_of_its_size(purify, logits, settings):
    assert_closed_form(
        mean_row(jaxpure.evaluate(purify, logits, X, LABELS, ensemble=4, **settings, **SIZES)), NOISE / 2
    )


def test_bpda_eot_attacks_an_ensemble_of_random_classifiers():
    result = jaxpure.evaluate(shifted, noisy_logits, X, LABELS, attack="bpda-eot", ensemble=8, **SIZES)
    assert_closed_form(mean_row(result), NOISE / 2)


def test_the_gradient_of_an_ensemble_is_that_of_its_mean_logits():
    defence = Defence(jax.tree_util.Partial(support.noisy), jax.tree_util.Partial(support.curved_logits), members=3)
    x, keys, draws = support.images(2), jaxpure.image_keys(0, [0, 1]), Draws(1, 1)
    (members,) = draws.map(lambda keys: defence.each_member(lambda own: own, keys), keys)

    def loss(logits):
        return jax.nn.logsumexp(logits, -1) - logits[..., 0]

    def by_hand(x):
        return loss(sum(support.curved_logits(support.noisy(own, x)) for own in members) / 3).sum()

    assert len(np.unique(jax.random.key_data(members).reshape(6, -1), axis=0)) == 6
    np.testing.assert_allclose(defence.gradient(keys, x, draws, loss).mean, jax.grad(by_hand)(x), atol=1e-5)


def test_an_ensemble_of_probabilities_is_attacked_as_the_logarithm_of_the_mean_that_is_scored():
    classify = RandomClassifier(jax.tree_util.Partial(lambda keys, x: jax.nn.softmax(100 * noisy_logits(keys, x))))
    scored, attacked = (Defence(Identity(), own, members=3) for own in (classify, LogProbabilities(classify)))
    keys = jaxpure.image_keys(0, range(len(X)))
    np.testing.assert_allclose(attacked(keys, X), np.log(scored(keys, X)), atol=1e-5)


@pytest.mark.parametrize(
    ("gradient", "keeps"),
    [
        ("exact", True),
        ("bpda", False),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("exact", False), ("spsa", False))),
    ],
)
def test_an_ensemble_reports_the_calls_that_it_makes(gradient, keeps, request):
    if not keeps:
        request.getfixturevalue("without_keeping")
    score = support.CountedScore()
    purify = jaxpure.diffusion_purifier(score, horizon=2)
    sizes = {"iterations": 1, "eot": 1, "draws": 1, "ensemble": 3, "gradient": gradient}
    cost = jaxpure.evaluate(purify, support.logits, support.images(1), [0], **sizes).cost.iloc[0]
    cosine = 3 * 2 * (4 + 1) if gradient == "bpda" else 0
    assert cost.defence_calls == 6
    assert cost.attack_calls + 2 * cost.defence_calls + cosine == sum(score.take())


def test_an_ensemble_of_a_defence_without_noise_is_that_defence(tmp_path):
    inputs = {"classifier": brightness, "data": (X, LABELS), "purifier": "none", "attack": "pgd", "iterations": 1}
    for size in (5, 1):
        result = jaxpure.run("evaluate", tmp_path, ensemble=size, **inputs)
        assert result.table("evaluate_cost").classifier_calls.item() == 2
    assert "ensemble" not in (tmp_path / "latex/evaluate_paper.tex").read_text()


def test_a_folder_takes_a_random_classifier_by_name_and_keeps_the_size_of_its_ensemble(cli, tmp_path):
    np.savez(tmp_path / "data.npz", images=X, labels=LABELS)
    given = ["--data", tmp_path / "data.npz", "--images", 8, "--out", tmp_path / "run", "--purifier", "none"]
    given += ["--classifier", f"{__name__}:noisy_logits", "--attack", "pgd", *support.flags(SIZES)]
    result = cli("evaluate", *given, "--ensemble", 4)
    assert "mean logits of 4" in result.out
    assert_closed_form(pd.read_csv(tmp_path / "run/evaluate.csv").iloc[0], NOISE / 2)
    assert "ensemble was 4 and is now 2" in cli("evaluate", *given, "--ensemble", 2).err


@pytest.mark.parametrize("load", [lambda: noisy_logits, lambda: jaxpure.load_classifier(Noisy())])
def test_what_would_freeze_the_noise_refuses_a_random_classifier(load, tmp_path):
    with pytest.raises(InputError, match=r"is treated as random, because .* only evaluate and to_torch"):
        jaxpure.pgd(load(), X, LABELS)
    with pytest.raises(InputError, match=r"is treated as random, because .* only evaluate and to_torch"):
        jaxpure.run("certify", tmp_path, classifier=load(), purifier=None, data=(X, LABELS))


def test_pytorch_gets_fresh_noise_at_each_call():
    module, x = jaxpure.to_torch(None, noisy_logits), torch.full((500, 3, 2, 2), 0.5)
    assert (module(x) - module(x))[:, 0].std() == pytest.approx(NOISE * 2**0.5, rel=0.15)


def test_only_a_function_that_needs_two_arguments_is_random():
    def apply(weights, x, scale=1):
        return scale * weights * brightness(x)

    supplied = functools.wraps(apply)(lambda x: apply(2, x))
    assert all(map(takes_keys, (noisy_logits, jax.jit(noisy_logits), functools.partial(apply, scale=2))))
    assert not any(map(takes_keys, (brightness, supplied, functools.partial(apply, 2), lambda x, keys=None: x)))


@pytest.mark.slow
def test_grey_images_reach_a_random_colour_module_with_fresh_noise():
    class InColour(Noisy):
        def forward(self, x):
            return super().forward(x.reshape(len(x), 3, 4, 4))

    def grey_purifier(keys, x):
        return x.reshape(len(x), 4, 4, 1)

    logits = jaxpure.load_classifier(InColour())
    assert_closed_form(
        mean_row(jaxpure.evaluate(grey_purifier, logits, X[..., :1], LABELS, attack="pgd", **SIZES)), NOISE
    )
