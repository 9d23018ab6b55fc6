"""A sampler of the user's own, from the public blocks and through a factory."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure import blocks
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.settings import AttackSettings
from jaxpure.purifiers import filters, guides
from tests import support
from tests.purifiers import own
from tests.support import curved_logits, curved_score, flags

OWN = "tests.purifiers.own"
X, KEYS = support.images(2), jaxpure.image_keys(0, [0, 1])


def signal(level):
    return np.exp(-0.1 * level / 1000 - 9.95 * (level / 1000) ** 2)


def test_noise_follows_from_its_address_alone():
    like = np.zeros((2, 32, 32, 3), np.float32)
    draws = np.stack([blocks.noise(KEYS, like, step, stream) for step, stream in ((0, 0), (1, 0), (0, 1))])
    np.testing.assert_allclose(np.cov(draws.reshape(6, -1)), np.eye(6), atol=0.08)
    np.testing.assert_array_equal(jax.jit(blocks.noise)(KEYS[1:], like[1:], 1)[0], draws[1, 1])


def test_noising_and_a_step_have_their_closed_forms():
    x, z = 2 * X - 1, support.images(2, seed=1)
    alpha_bar = np.prod(1 - np.linspace(1e-4, 0.02, 1000)[:100])
    np.testing.assert_allclose(blocks.noised(x, 100, z), alpha_bar**0.5 * x + (1 - alpha_bar) ** 0.5 * z, atol=1e-6)
    psi, v = support.score(x, 0.1), 1 - signal(100) / signal(40)
    expected = (x + v * psi) / (1 - v) ** 0.5 + (v * (1 - signal(40)) / (1 - signal(100))) ** 0.5 * z
    np.testing.assert_allclose(blocks.reverse_step(support.score, x, 100, 40, z)[0], expected, atol=1e-6)


@pytest.mark.parametrize("sampler", ["euler", "diffpure", "ddpm", "ddim", "posterior"])
def test_under_every_sampler_the_estimate_is_the_posterior_mean(sampler):
    x = 2 * X - 1
    mean = signal(100) ** 0.5 * support.VARIANCE / (signal(100) * support.VARIANCE + 1 - signal(100)) * x
    np.testing.assert_allclose(blocks.reverse_step(support.score, x, 100, 99, x, sampler=sampler)[1], mean, atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: blocks.noised(X, 0.1, X), "whole number from 0 to 1000"),
        (
            lambda: blocks.reverse_step(support.score, X, 10, 20, X),
            "level > after >= 0, but got level = 10 and after = 20",
        ),
        (lambda: blocks.noise(KEYS[0], X), "a single key"),
        (lambda: blocks.chain(support.score, 4, lambda x, step: step.take(x))(KEYS, X), "guide returns a tuple"),
    ],
)
def test_misused_blocks_say_why(call, message):
    with pytest.raises(jaxpure.InputError, match=message):
        call()


@pytest.mark.parametrize(
    "mode", ["exact", "strided", *(pytest.param(m, marks=pytest.mark.slow) for m in ("surrogate", "adjoint"))]
)
def test_a_guide_from_the_blocks_has_the_gradients_of_the_same_one_of_ours(mode, monkeypatch):
    monkeypatch.setattr(guides, "low_pass", lambda x, factor: x)
    assert guides.low_pass is not filters.low_pass

    def gradient(name):
        view = GRADIENTS[mode].view(
            jaxpure.load_purifier(name, curved_score, horizon=20), curved_logits, AttackSettings()
        )
        return jax.jit(jax.grad(lambda x: view(KEYS, x)[:, 0].sum()))(X)

    assert support.error(gradient(f"{OWN}:dda:strength=0.02"), gradient("dda:strength=0.02:factor=7")) < 1e-4


def test_options_take_the_types_of_their_parameters():
    purify = jaxpure.load_purifier(f"{OWN}:with_options:Strength=1/4:steps=3:name=7:flag=True:free=2.5", "absent.pth")
    assert [(value, type(value)) for value in own.with_options.seen] == [
        (v, type(v)) for v in (0.25, 3, "7", True, 2.5)
    ]
    np.testing.assert_array_equal(purify(KEYS, X), X / 4)
    np.testing.assert_array_equal(jaxpure.load_purifier(f"{OWN}:with_options", strength=2)(KEYS, X), 2 * X)


@pytest.mark.parametrize(
    ("command", "purifier", "message"),
    [
        ("evaluate", f"{OWN}:with_options:strenght=1", "Did you mean 'strength'"),
        ("evaluate", f"{OWN}:with_options:strength=high", "must be a number"),
        ("evaluate", f"{OWN}:needs_an_option", "needs a value for its option strength"),
        ("evaluate", f"{OWN}:makes_nothing", "returned an int. It does not have the form purify(keys, x)"),
        ("evaluate", "tests.support:noisy:strength=1", "does not have any options"),
        ("horizon", f"{OWN}:by_hand", "is not one"),
        ("horizon", f"{OWN}:on_another_score", "with that score unchanged"),
        ("horizon", f"{OWN}:with_momentum", "has a carry, but"),
        ("horizon", "freqpure", "and pass only its state between steps"),
        ("horizon", f"{OWN}:by_horizon", "depends on the horizon"),
        ("horizon", f"{OWN}:dda:horizon=5", "Use --horizons"),
    ],
)
def test_bad_factories(command, purifier, message, cli, toy, tmp_path):
    result = cli(
        command, *flags(toy), "--images", 2, "--horizons", "5,10", "--purifier", purifier, "--out", tmp_path / "o"
    )
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "o").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "passes", "per_gradient"), [("dda", 2 * 6, 2), ("asks_twice_more", 3 * 6, 2), ("by_hand", 3, 3)]
)
def test_a_dry_run_counts_every_pass_through_the_score(factory, passes, per_gradient, cli, toy, tmp_path):
    """A short `blocks.chain` keeps its activations."""
    settings = {"attack": "pgd", "images": 2, "horizons": 6, "iterations": 4, "eot": 1, "draws": 5}
    planned = cli("evaluate", *flags(toy | settings), "--purifier", f"{OWN}:{factory}", "--dry-run", "--out", tmp_path)
    assert f"up to {2 * (4 * per_gradient + 2 * 5) * passes:,} network evaluations" in planned.out, (
        planned.out + planned.err
    )


@pytest.mark.slow
def test_the_experiments_follow_a_users_chain_as_they_do_ours(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "low_pass", lambda x, factor: x)
    settings = toy | {"images": 2, "horizons": "4,8", "control-images": 0, "coupling": "shared", "sampler": "ddpm"}
    for out, purifier in (("own", f"{OWN}:dda"), ("ours", "dda:factor=7")):
        result = cli("trajectory", *flags(settings), "--purifier", purifier, "--out", tmp_path / out)
        assert result.status == 0, result.err
    plain = cli("trajectory", *flags(settings), "--out", tmp_path / "plain", "--dry-run")
    own_table, our_table = (pd.read_csv(tmp_path / out / "trajectory.csv") for out in ("own", "ours"))
    pd.testing.assert_frame_equal(own_table, our_table, rtol=1e-4)
    counts = [json.loads((tmp_path / out / "run.json").read_text())["evaluations"] for out in ("own", "ours")]
    assert counts == [2 * int(re.search(r"(\d+) network", plain.out)[1])] * 2


@pytest.mark.slow
def test_a_folder_knows_an_edited_factory(toy, tmp_path):
    def evaluate(strength):
        def make(score):
            return blocks.chain(score, 2, lambda x, step: step.take(x)[0] + strength * jnp.sin(x))

        return jaxpure.run("evaluate", tmp_path, **toy, purifier=make, gradient="classifier", images=1, iterations=1)

    assert set(evaluate(0.1).table("evaluate").purifier) == set(evaluate(0.1).table("evaluate").purifier) == {"make"}
    with pytest.raises(jaxpure.InputError, match="purifier make now gives different outputs"):
        evaluate(0.2)


def test_diffpure_clips_unless_told_not_to():
    white = np.ones_like(X)
    clipped, free = (
        jaxpure.load_purifier(f"diffpure:clip={clip}", lambda x, s: 0 * x, horizon=5)(KEYS, white)
        for clip in ("true", "False")
    )
    assert free.max() > 1
    np.testing.assert_array_equal(clipped, free.clip(0, 1))
