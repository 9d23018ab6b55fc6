"""The gradient modes, and the five errors that Kassis, Hengartner and Yu 2025 found in published attacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks.defence import Draws
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.settings import AttackSettings
from jaxpure.diffusion import chain
from jaxpure.diffusion.noise import Stream, addressed, normal
from jaxpure.protocols import as_pytree
from tests import support
from tests.support import curved_logits, curved_score, error, golden, nhwc

KEYS, X, LABELS = jaxpure.image_keys(0, [0, 1]), support.images(2), np.array([0, 3])


def gradient(purify, mode="exact", draws=Draws(1, 1), keys=KEYS, x=X):  # noqa: B008
    view = GRADIENTS[mode].view(purify, as_pytree(curved_logits), AttackSettings(surrogate=5))
    return jax.jit(lambda view, x: view.gradient(keys, x, draws, lambda f: cross_entropy(f, LABELS)).mean)(view, x)


def plain_gradient(purify, x=X, draw=0):
    keys = addressed(KEYS, Stream.ATTACK, draw)
    return jax.jit(jax.grad(lambda x: cross_entropy(curved_logits(purify(keys, x)), LABELS).sum()))(x)


def unrolled(horizon, stride=1):
    """Euler's chain from its formula, with nothing recomputed."""

    def purify(keys, x):
        signal = np.exp(-0.1 * horizon / 1000 - 9.95 * (horizon / 1000) ** 2)
        u = signal**0.5 * (2 * x - 1) + (1 - signal) ** 0.5 * normal(keys, Stream.FORWARD, horizon, x)
        for t in range(horizon, 0, -stride):
            variance = support.beta_ds(t, stride)
            u += variance * (u / 2 + curved_score(u, t / 1000)) + variance**0.5 * normal(keys, Stream.REVERSE, t, x)
        return ((u + 1) / 2).clip(0, 1)

    return purify


def test_recomputed_steps_have_the_forward_noise():
    purify = jaxpure.diffusion_purifier(curved_score, 100, stride=10)
    assert error(gradient(purify), plain_gradient(unrolled(100, 10))) < 1e-5
    assert error(plain_gradient(purify, draw=1), plain_gradient(purify)) > 0.1


@pytest.mark.parametrize("sampler", ["euler", "diffpure", "ddpm"])
def test_recomputed_steps_have_the_forward_times(sampler):
    times = []

    def score(x, s):
        jax.debug.callback(lambda s: times.append(float(s)), s, ordered=True)
        return curved_score(x, s)

    gradient(jaxpure.diffusion_purifier(score, 100, sampler=sampler)).block_until_ready()
    jax.effects_barrier()
    assert times[100:] == times[99::-1]
    np.testing.assert_allclose(times[:100], np.arange(100, 0, -1) / 1000, atol=2e-6)


def test_eot_averages_independent_draws_however_they_are_batched():
    mean = np.mean([plain_gradient(support.noisy, draw=draw) for draw in range(4)], axis=0)
    for group in (1, 4):
        assert error(gradient(as_pytree(support.noisy), draws=Draws(4, group)), mean) < 1e-5

    def spread(count):
        estimate = jax.jit(lambda keys: gradient(as_pytree(support.noisy), draws=Draws(count, 16), keys=keys))
        first, second = (estimate(jaxpure.image_keys(seed, [0, 1])) for seed in (1, 2))
        return float(jnp.square(first - second).sum())

    assert 16 / 3 < spread(16) / spread(256) < 16 * 3


@pytest.mark.parametrize("name", ["gdmp:distance=ssim:rounds=1", "dda"])
def test_the_path_through_a_guide_is_kept(name, monkeypatch):
    from jaxpure.purifiers import diffusion

    with jax.enable_x64():
        purify = jaxpure.load_purifier(name, curved_score, horizon=60, stride=20)
        x, v, keys = X.astype(float), support.images(2, 1).astype(float) - 0.5, addressed(KEYS, Stream.ATTACK, 0)
        ends = [cross_entropy(curved_logits(purify(keys, x + h * v)), LABELS).sum() for h in (1e-6, -1e-6)]
        slope = float(ends[0] - ends[1]) / 2e-6
        assert float(jnp.vdot(gradient(purify, x=x), v)) == pytest.approx(slope, rel=1e-6)

        anchor = diffusion.Anchor
        monkeypatch.setattr(diffusion, "Anchor", lambda keys, image: anchor(keys, jax.lax.stop_gradient(image)))
        dropped = plain_gradient(lambda keys, x: purify._run(keys, x)[0], x)
        assert float(jnp.vdot(dropped, v)) != pytest.approx(slope, rel=1e-2)


def test_the_surrogate_is_one_short_chain_both_ways():
    purify = jaxpure.diffusion_purifier(curved_score, 100, stride=4)
    assert error(gradient(purify, "surrogate"), plain_gradient(unrolled(100, 20))) < 1e-5


def test_bpda_and_classifier_gradients():
    purify, at = as_pytree(support.noisy), jax.grad(lambda x: cross_entropy(curved_logits(x), LABELS).sum())
    assert error(gradient(purify, "bpda"), at(support.noisy(addressed(KEYS, Stream.ATTACK, 0), X))) < 1e-5
    assert error(gradient(purify, "classifier"), at(X)) < 1e-5


def test_exact_and_adjoint_gradients_are_diffpures(monkeypatch):
    """The golden's draws stand in for ours."""
    stored = np.load(golden("sampler_diffpure.npz"))
    steps = jnp.asarray(nhwc(stored["dW"]) / np.sqrt(stored["dt"])[:, None, None, None, None])
    monkeypatch.setattr(
        chain, "normal", lambda keys, stream, t, like: nhwc(stored["e"]) if stream == Stream.FORWARD else steps[20 - t]
    )
    from jaxpure.purifiers import scaling

    monkeypatch.setattr(scaling, "to_images", lambda states: states)
    purify = jaxpure.load_purifier("diffpure", support.tiny_score_file(), horizon=20)
    pull = jax.jit(jax.grad(lambda u, p: jnp.vdot(p._run(KEYS, (u + 1) / 2)[0], nhwc(stored["cotangent"]))))
    exact, adjoint = (pull(nhwc(stored["x0"]), p) for p in (purify, purify.adjoint()))
    assert error(exact, nhwc(stored["grad_x0"])) < 5e-5
    assert error(adjoint, nhwc(stored["grad_x0_adjoint"])) < 1e-3
    assert float(jnp.linalg.norm(adjoint - exact) / jnp.linalg.norm(exact)) == pytest.approx(0.095, abs=0.002)


def test_the_adjoint_stores_no_states():
    def memory(mode, horizon):
        view = GRADIENTS[mode].view(jaxpure.diffusion_purifier(curved_score, horizon), curved_logits, AttackSettings())
        program = jax.jit(jax.grad(lambda x: view(KEYS, x).sum()))
        return program.lower(X).compile().memory_analysis().temp_size_in_bytes

    assert memory("exact", 400) > 400 * X.nbytes > 10 * memory("adjoint", 400)
