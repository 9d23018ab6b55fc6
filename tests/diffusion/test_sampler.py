import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.checks.parity import compare, read_golden
from jaxpure.diffusion.chain import denoise, noised, reverse_noise
from jaxpure.diffusion.euler import diffpure_grid
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.schedule import ALPHA_BAR
from jaxpure.diffusion.step import damped, stack
from jaxpure.errors import InputError
from jaxpure.inputs.models import as_score
from jaxpure.models.adm import ADM
from tests import support
from tests.support import error, golden, nhwc


@pytest.mark.parametrize("name", ["sampler_textbook.npz", "sampler_diffpure.npz"])
def test_euler_goldens_with_gradients(name):
    checks, _ = compare(open_model(support.tiny_score_file()), read_golden(golden(name)))
    assert [(check.tolerance, check.passed) for check in checks] == [(5e-5, True)] * 2


def test_diffpure_grids_are_exact():
    stored = np.load(golden("sampler_grids.npz"))
    np.testing.assert_allclose(ALPHA_BAR[1:], stored["alphas_cumprod"], rtol=1e-5)
    for horizon in (1, 20, 75, 100, 125, 150, 500, 1000):
        np.testing.assert_array_equal(diffpure_grid(horizon), stored[f"tau_{horizon}"])
        times = jnp.asarray(stack(Sampler("diffpure").steps(horizon)).s)
        np.testing.assert_array_equal(ADM.diffpure_timestep(None, times), stored[f"adm_index_{horizon}"])


def test_ancestral_golden_with_learned_variance():
    stored, sampler = np.load(golden("sampler_ddpm_adm.npz")), Sampler("ddpm")
    score = as_score(open_model(golden("tiny_adm.pt"), head_width=16), "float32")
    (alpha, sigma), z = sampler.forward_scales(20), jnp.asarray(nhwc(stored["z"]))
    start = nhwc(alpha * stored["x0"] + sigma * stored["e"])
    final = jax.jit(
        lambda score: denoise(score, sampler, stack(sampler.steps(20)), start, lambda step: z[20 - step.t])[0]
    )(score)
    assert error(final, nhwc(stored["final"])) < 5e-5


@pytest.mark.parametrize("stride", [1, 10])
@pytest.mark.parametrize("name", ["ddpm", "ddim"])
def test_discrete_samplers_follow_diffusers(name, stride):
    options = {"timestep_spacing": "trailing", "clip_sample": name == "ddpm"}
    peer = (
        diffusers.DDPMScheduler(variance_type="fixed_large", **options)
        if name == "ddpm"
        else diffusers.DDIMScheduler(**options)
    )
    peer.set_timesteps(1000 // stride)
    sampler, theirs = Sampler(name, stride), torch.randn(2, 4, 4, 3, generator=torch.Generator().manual_seed(0))
    ours = jnp.asarray(theirs.numpy())

    def score(x, s):
        return -jnp.sin(x) / jnp.sqrt(-jnp.expm1(-0.1 * s - 9.95 * s**2))

    for step in sampler.steps(30):
        z = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(step.t)).numpy()
        result = peer.step(theirs.sin(), step.t - 1, theirs, generator=torch.Generator().manual_seed(step.t))
        # The last step returns the estimate of x₀. diffusers adds noise to it if the step is a long one; we never do.
        theirs = result.prev_sample if step.t > stride else result.pred_original_sample
        ours = sampler.advance(score, ours, step, z)
    # diffusers forms 1 - ᾱ in float32, which keeps three digits at t = 1.
    assert error(ours, theirs.numpy()) < 5e-4


@pytest.mark.parametrize("stride", [1, 7])
def test_the_output_has_the_closed_form_mean_and_variance(stride):
    sampler, keys, x = Sampler(stride=stride), jaxpure.image_keys(0, np.arange(512)), jnp.full((512, 8, 8, 3), 0.9)
    start = noised(sampler, 100, keys, x)
    final = denoise(support.score, sampler, stack(sampler.steps(100)), start, reverse_noise(keys, x))[0]
    mean, variance = 0.8 * 0.896282**0.5, 1 - 0.896282
    for t in range(100, 0, -stride):
        gain = support.step_gain(t, stride=min(stride, t))
        mean, variance = gain * mean, gain**2 * variance + support.beta_ds(t, min(stride, t))
    assert float(final.mean()) == pytest.approx(mean, abs=4 * (variance / x.size) ** 0.5)
    assert float(final.var()) == pytest.approx(variance, rel=4 * (2 / x.size) ** 0.5)


def test_damping_scales_the_first_moves_noise_included():
    sampler, keys = Sampler(), jaxpure.image_keys(0, [0])
    start = x = jnp.asarray(support.images(1))
    for t in range(12, 0, -1):
        plain = support.step_gain(t) * x + support.beta_ds(t) ** 0.5 * normal(keys, Stream.REVERSE, t, x)
        x = x + (0.5 if t > 7 else 1) * (plain - x)
    steps = stack(damped(sampler.steps(12), 0.5, 5))
    assert error(denoise(support.score, sampler, steps, start, reverse_noise(keys, x))[0], x) < 1e-6


def test_noise_follows_the_image_and_not_the_batch():
    purify, x = jaxpure.diffusion_purifier(support.score, 20), support.images(3)
    together = purify(jaxpure.image_keys(5, [7, 8, 9]), x)
    np.testing.assert_allclose(purify(jaxpure.image_keys(5, [9]), x[2:]), together[2:], atol=1e-6)
    assert error(purify(jaxpure.image_keys(6, [7, 8, 9]), x), together) > 0.1


@pytest.mark.slow
def test_the_purifiers_gradient_matches_finite_differences():
    with jax.enable_x64():
        purify = jaxpure.diffusion_purifier(lambda x, s: -3 * jnp.tanh(4 * x + jnp.roll(x, 1, 1)), 30)
        keys, x, v = jaxpure.image_keys(0, [0]), support.images(1).astype(float), support.images(1, 1).astype(float)

        def loss(x):
            return jnp.square(purify(keys, x)).sum()

        slope = (loss(x + 1e-6 * v) - loss(x - 1e-6 * v)) / 2e-6
        assert float(jnp.vdot(jax.grad(loss)(x), v)) == pytest.approx(float(slope), rel=1e-7)


@pytest.mark.parametrize(("horizon", "message"), [(0.1, "write 100"), (2000, "from 1 to 1000"), (0, "from 1 to 1000")])
def test_bad_horizons(horizon, message):
    with pytest.raises(InputError, match=message):
        jaxpure.diffusion_purifier(support.score, horizon)
