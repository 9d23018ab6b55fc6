"""The purifiers that papers compare with, against their algorithms in NumPy on Gaussian data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure import blocks
from jaxpure.diffusion.noise import Stream, addressed, normal
from jaxpure.diffusion.sampler import Anchor
from jaxpure.errors import InputError
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.counting import stand_in_score, with_counted_calls
from jaxpure.purifiers.freqpure import with_low_frequencies
from tests import support
from tests.purifiers import own

VARIANCE = 0.3
SCORE = support.gaussian_score(VARIANCE)
KEYS, X = jaxpure.image_keys(0, [3, 8]), support.images(2)
U = 2 * X.astype(float) - 1


def shrinkage(sigma):
    """The Gaussian denoiser is D(v, σ) = k v for this k."""
    return VARIANCE / (VARIANCE + sigma**2)


def drawn(stream, step):
    return np.asarray(normal(KEYS, stream, step, X), float)


def as_images(states):
    return ((states + 1) / 2).clip(0, 1)


def alpha_bar(level):
    return np.exp(-0.1 * level / 1000 - 9.95 * (level / 1000) ** 2)


def predicted(u, signal):
    """The clean state and the noise that the Gaussian's network predicts."""
    noise = np.sqrt(1 - signal) * u / (signal * VARIANCE + 1 - signal)
    return (u - np.sqrt(1 - signal) * noise) / np.sqrt(signal), noise


def ancestral(estimate, noise, now, then, z):
    variance = (1 - now / then) * (1 - then) / (1 - now)
    return np.sqrt(then) * estimate + np.sqrt(1 - then - variance) * noise + np.sqrt(variance) * z


def adam(v, gradient, steps, rate, project=lambda v: v):
    first = second = 0
    for t in range(1, steps + 1):
        g = gradient(v, t - 1)
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
        v = project(v - rate * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8))
    return v


def test_the_denoiser_shrinks_each_image_by_its_own_level():
    sigma = np.array([0.1, 2.0])
    np.testing.assert_allclose(blocks.denoise(SCORE, U, sigma), shrinkage(sigma)[:, None, None, None] * U, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "middle", "steps", "rate", "bound"),
    [("lm", 0.5, 5, 0.1, np.inf), ("scoreopt", 0.25, 20, 0.01, np.inf), ("lm:bound=8/255", 0.5, 5, 0.1, 16 / 255)],
)
def test_the_clean_form_is_adam_on_the_denoising_error(name, middle, steps, rate, bound):
    def gradient(v, t):
        uniform = np.asarray(jax.vmap(jax.random.uniform)(addressed(KEYS, Stream.LEVEL, t)), float)
        sigma = (middle - 0.1 + 0.2 * uniform)[:, None, None, None]
        k = shrinkage(sigma)
        return 2 / v[0].size * (k - 1) * ((k - 1) * v + k * sigma * drawn(Stream.FORWARD, t))

    expected = adam(U, gradient, steps, rate, lambda v: v.clip(U - bound, U + bound))
    np.testing.assert_allclose(jaxpure.load_purifier(name, SCORE)(KEYS, X), as_images(expected), atol=2e-5)


def test_the_noised_form_is_adam_on_the_error_in_the_noise():
    k, z = shrinkage(0.25), drawn(Stream.FORWARD, 0)
    v = adam(U + 0.25 * z, lambda v, t: 2 / v[0].size * (1 - k) / 0.25 * ((1 - k) * v / 0.25 - z), 5, 0.1)
    np.testing.assert_allclose(jaxpure.load_purifier("scoreopt:form=n", SCORE)(KEYS, X), as_images(k * v), atol=2e-5)
    converged = jaxpure.load_purifier("scoreopt:form=n:steps=600", SCORE)(KEYS, X)
    np.testing.assert_allclose(converged, as_images(k * 0.25 * z / (1 - k)), atol=5e-3)


def test_the_smoothed_gradient_sees_the_mean_effect_of_adams_first_step_which_the_exact_one_misses():
    """The step is -rate · sign(a u + b z). Over z, its mean has the slope -rate · √(2/π) · a / |b| at u = 0."""
    purify, k, grey = jaxpure.load_purifier("lm:steps=1:spread=0", SCORE), shrinkage(0.5), np.full_like(X, 0.5)
    of_mean = -0.1 * np.sqrt(2 / np.pi) * (1 - k) / (k * 0.5)
    exact, smoothed = (jax.grad(lambda x, p=each: p(KEYS, x).sum())(grey) - 1 for each in (purify, purify.smoothed()))
    assert abs(np.median(exact)) < 0.01 * abs(of_mean)
    z = drawn(Stream.FORWARD, 0)
    as_descent = of_mean * np.sqrt(np.pi / 2) / np.sqrt(np.square(z).mean((1, 2, 3), keepdims=True))
    np.testing.assert_allclose(smoothed, np.broadcast_to(as_descent, X.shape), rtol=1e-3)
    five_steps = jaxpure.load_purifier("lm", SCORE)
    np.testing.assert_allclose(five_steps.smoothed()(KEYS, X), five_steps(KEYS, X), atol=1e-6)


def test_their_surrogate_denoises_in_one_shot():
    expected = as_images(shrinkage(0.25) * (U + 0.25 * drawn(Stream.FORWARD, 0)))
    np.testing.assert_allclose(jaxpure.load_purifier("scoreopt", SCORE).surrogate(5)(KEYS, X), expected, atol=1e-6)


def test_the_exact_gradient_is_finite_where_adam_has_no_gradient():
    purify = jaxpure.load_purifier("scoreopt:form=n", lambda x, s: 0 * x)
    assert np.isfinite(jax.grad(lambda x: purify(KEYS, x).sum())(X)).all()


def test_adbm_clips_its_estimate_and_keeps_the_noise():
    signal, x = np.cumprod(1 - np.linspace(1e-6, 0.02, 1000)), np.float32(X > 0.5)
    u, clipped = np.sqrt(signal[100]) * (2 * x - 1) + np.sqrt(1 - signal[100]) * drawn(Stream.FORWARD, 100), 0
    for index in (99, 79, 59, 39, 19):
        noise, then = predicted(u, alpha_bar(index + 1))[1], signal[index - 20] if index > 19 else 1
        estimate = (u - np.sqrt(1 - signal[index]) * noise) / np.sqrt(signal[index])
        u, clipped = np.sqrt(then) * estimate.clip(-1, 1) + np.sqrt(1 - then) * noise, clipped + (abs(estimate) > 1)
    assert clipped.sum() > 10
    np.testing.assert_allclose(jaxpure.load_purifier("adbm", SCORE)(KEYS, x), as_images(u), atol=1e-5)


def test_mimic_starts_from_noise_and_is_guided_in_69_steps():
    u, guided = drawn(Stream.FORWARD, 1000), range(789, 108, -10)
    for index in range(999, 0, -10):
        estimate, noise = predicted(u, alpha_bar(index + 1))
        u = ancestral(estimate, noise, alpha_bar(index + 1), alpha_bar(index - 9), drawn(Stream.REVERSE, index + 1))
        u -= (index in guided) * 0.3662109375 * np.sign(estimate - U)
    assert len(guided) == 69
    # A sign that rounding turns over moves a pixel for good.
    assert (abs(jaxpure.load_purifier("mimic", SCORE)(KEYS, X) - as_images(u)) < 1e-4).mean() > 0.99
    unguided = jaxpure.load_purifier("mimic:strength=0", SCORE)
    np.testing.assert_array_equal(unguided(KEYS, X), unguided(KEYS, 1 - X))


def test_mimics_push_is_the_authors_gradient_and_its_derivative_that_of_tanh():
    """Their guide differentiates two L1 distances, each averaged over 16 images of 32x32, with the noise constant."""
    (x, noise, image), signal = np.random.default_rng(0).normal(size=(3, 16, 32, 32, 3)) / 4, alpha_bar(500)
    purify = jaxpure.load_purifier("mimic", SCORE)
    step, guide = purify.sampler.steps(1000)[50], purify.sampler.guide

    def estimate(x):
        return (x - np.sqrt(1 - signal) * noise) / np.sqrt(signal)

    def distances(x):
        gap = estimate(x) - image
        return jnp.abs(gap).sum(3).mean() + jnp.abs(gap.repeat(4, 1).repeat(4, 2)).sum(3).mean()

    def push(image):
        return guide(lambda x: (0 * x, estimate(x)), x, step, Anchor(None, image))

    np.testing.assert_allclose(push(image), -3000 * np.sqrt(signal) * jax.grad(distances)(x), rtol=1e-4)
    smooth = jax.grad(lambda image: -guide.strength * jnp.tanh((estimate(x) - image) / 0.1).sum())(image)
    np.testing.assert_allclose(jax.grad(lambda image: push(image).sum())(image), smooth, atol=1e-4)


def swapped(x, reference, radius, phase_radius, slack):
    own, other = np.fft.fft2(x, axes=(1, 2)), np.fft.fft2(reference, axes=(1, 2))
    rows, columns = (np.minimum(np.arange(side), side - np.arange(side)) for side in x.shape[1:3])
    distance = np.hypot(rows[:, None], columns)[..., None]
    near = np.angle(other) + ((np.angle(own) - np.angle(other) + np.pi) % (2 * np.pi) - np.pi).clip(-slack, slack)
    phase = np.where(distance <= phase_radius, near, np.angle(own))
    spectrum = np.where(distance <= radius, abs(other), abs(own)) * np.exp(1j * phase)
    return abs(np.fft.ifft2(spectrum, axes=(1, 2))).clip(0, 1)


@pytest.mark.parametrize("options", [(2, 2, 0), (1, 2, 0.3), (2, 1, 0)])
def test_low_frequencies_are_exchanged_as_in_numpy(options):
    x, reference = np.random.default_rng(0).uniform(size=(2, 2, 8, 6, 3)).astype(np.float32)
    np.testing.assert_allclose(with_low_frequencies(x, reference, *options), swapped(x, reference, *options), atol=1e-5)
    assert np.isfinite(jax.grad(lambda x: with_low_frequencies(x, reference, *options).sum())(0 * x)).all()


def test_the_widest_radius_gives_the_reference_and_the_narrowest_its_means():
    reference = support.images(2, 1)
    np.testing.assert_allclose(with_low_frequencies(X, reference, 6, 6, 0), reference, atol=1e-6)
    shifted = X + (reference - X).mean((1, 2), keepdims=True)
    np.testing.assert_allclose(with_low_frequencies(X, reference, 0, 0, 0), shifted, atol=1e-6)


def test_freqpure_takes_each_reference_from_its_rounds_input():
    u, t = U, 350
    for depth in [20] * 5 + [50] * 5:
        given, z = u, drawn(Stream.FORWARD, 50) if t == 350 else drawn(Stream.ROUND, t)
        u = np.sqrt(alpha_bar(depth)) * u + np.sqrt(1 - alpha_bar(depth)) * z
        for level in range(depth, 0, -depth // 5):
            noised = np.sqrt(alpha_bar(51)) * given + np.sqrt(1 - alpha_bar(51)) * drawn(Stream.GUIDE, t)
            (estimate, noise), reference = predicted(u, alpha_bar(level)), predicted(noised, alpha_bar(51))[0]
            estimate = 2 * swapped(as_images(estimate), as_images(reference), 3, 3, 0) - 1
            u = ancestral(estimate, noise, alpha_bar(level), alpha_bar(level - depth // 5), drawn(Stream.REVERSE, t))
            t -= depth // 5
    np.testing.assert_allclose(jaxpure.load_purifier("freqpure", SCORE)(KEYS, X), as_images(u), atol=2e-5)


@pytest.mark.parametrize(
    ("name", "calls", "in_surrogate"),
    [("lm", 10, 1), ("scoreopt", 40, 1), ("scoreopt:form=n", 11, 1), ("mimic", 100, 5), ("freqpure", 100, 2)],
)
def test_the_declared_calls_are_those_that_are_made(name, calls, in_surrogate):
    purify = jaxpure.load_purifier(name, stand_in_score)
    for each, expected in ((purify, calls), (purify.surrogate(5), in_surrogate)):
        undeclared = as_pytree(lambda keys, x, each=each: each(keys, x))
        counted = with_counted_calls(name, undeclared, X.shape[1:], undeclared, stand_in_score)
        assert counted.network_calls[0].times == each.network_calls[0].times == expected


def test_a_users_likelihood_maximisation_has_our_values_and_gradient(monkeypatch):
    monkeypatch.setattr(blocks, "noise", lambda keys, like, step: normal(keys, Stream.FORWARD, step, like))
    ours, theirs = jaxpure.load_purifier("lm:spread=0", support.curved_score), own.lm(support.curved_score)
    results = [jax.value_and_grad(lambda x, f=f: jnp.square(f(KEYS, x)).sum())(X) for f in (ours, theirs)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), *results)


def test_a_guides_carry_reaches_every_step_and_every_gradient():
    """The guide returns the sum of the input over the steps so far, so all else drops out."""

    def guide(x, step, kept):
        total, count = kept[0] + step.image * (step.level - step.after) / 100, kept[1] + 1
        return total + 0 * step.denoise(x, 0.1), (total, count)

    purify = blocks.chain(SCORE, 40, guide, stride=5, rounds=2, carry=lambda image: (image / 10, 0))
    for each in (purify, purify.strided(2), purify.surrogate(2), purify.in_one_step()):
        y, pull_back = jax.vjp(lambda x, each=each: each(KEYS, x), X)
        np.testing.assert_allclose(y, as_images(0.9 * U), atol=1e-6)
        np.testing.assert_allclose(pull_back(np.ones_like(X))[0], 0.9, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: blocks.chain(SCORE, 5, carry=jnp.zeros_like), "got a carry but no guide"),
        (lambda: blocks.iterate(SCORE, 2, lambda x, step, kept: (x, kept), carry=0), "carry must be a function"),
        (lambda: blocks.iterate(SCORE, 2, lambda x, step, kept: x, carry=jnp.zeros_like), "and the next carry"),
        (
            lambda: blocks.iterate(SCORE, 2, lambda x, step, kept: (x, x[0]), carry=jnp.zeros_like),
            "must return a carry with the same structure",
        ),
        (lambda: blocks.iterate(SCORE, 2, lambda x, step: x.sum()), "The update returns"),
        (lambda: blocks.iterate(SCORE, 0, lambda x, step: x), "steps"),
    ],
)
def test_misused_carries_and_updates_say_why(make, message):
    with pytest.raises(InputError, match=message):
        make()(KEYS, X)
