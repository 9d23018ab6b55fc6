"""The sampler for short chains, and the warning that leads to it."""

import diffusers
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxpure
from jaxpure.diffusion.sampler import Sampler
from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.purifiers.catalogue import options_of
from tests import support
from tests.support import error

LEVELS = np.arange(1001) / 1000
SIGNAL = np.exp(-0.1 * LEVELS - 9.95 * LEVELS**2)


@pytest.mark.parametrize("stride", [1, 20])
def test_it_follows_diffusers_on_the_continuous_schedule(stride):
    peer = diffusers.DDPMScheduler(variance_type="fixed_small", clip_sample=False, timestep_spacing="trailing")
    peer.alphas_cumprod = torch.tensor(SIGNAL[1:])
    peer.set_timesteps(1000 // stride)
    sampler, theirs = Sampler("posterior", stride), 2 * torch.tensor(support.images(2), dtype=torch.float64)
    ours = jnp.asarray(theirs.numpy(), jnp.float32)

    def score(x, s):
        return -jnp.sin(x) / jnp.sqrt(-jnp.expm1(-0.1 * s - 9.95 * s**2))

    for step in sampler.steps(60):
        z = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(step.t), dtype=torch.float64).numpy()
        theirs = peer.step(theirs.sin(), step.t - 1, theirs, torch.Generator().manual_seed(step.t)).prev_sample
        ours = sampler.advance(score, ours, step, z.astype(np.float32))
    assert theirs.max() > 1.2
    assert error(ours, theirs.numpy()) < 1e-5


@pytest.mark.parametrize(("horizon", "stride"), [(100, 1), (100, 30), (1000, 500)])
def test_a_step_of_any_length_leaves_the_noise_of_its_level(horizon, stride):
    """All the data is the image 0, whose score is -x / (1 - ᾱ)."""
    sampler = Sampler("posterior", stride)
    assert sampler.forward_scales(horizon) == pytest.approx(np.sqrt([SIGNAL[horizon], 1 - SIGNAL[horizon]]))
    for step in sampler.steps(horizon):
        variance = 1 - SIGNAL[step.level]
        gain = 1 + step.state_rate + step.estimate_rate * (step.from_state - step.from_score / variance)
        assert gain**2 * variance + step.noise**2 == pytest.approx(1 - SIGNAL[step.after], abs=1e-12)


@pytest.mark.parametrize("name", ["gdmp", "ilvr", "dda", "oap-guided", "dual-path"])
def test_guided_chains_take_it_and_no_other(name):
    def taken(flag):
        return options_of(Named.parse(name), {"sampler": flag}).make_sampler(None).name

    assert [taken(flag) for flag in ("Posterior", "euler", "ddim", None)] == ["posterior", "ddpm", "ddpm", "ddpm"]
    with pytest.raises(InputError, match="Accepted: ddpm, posterior"):
        options_of(Named.parse(f"{name}:sampler=ddim"))


def test_diffpure_keeps_its_grid():
    assert options_of(Named.parse("diffpure"), {"sampler": "posterior"}).make_sampler(None).name == "diffpure"


@pytest.mark.parametrize(
    ("name", "warns"),
    [
        ("diffusion:stride=20", True),
        ("diffusion:stride=20:sampler=ddpm", True),
        ("diffpure:stride=20", True),
        ("gdmp:stride=18", True),
        ("diffusion:stride=5", False),
        ("diffusion:stride=20:horizon=4", False),
        ("diffusion:stride=100:sampler=ddpm", False),  # Its one step adds no noise.
        ("diffusion:stride=20:sampler=ddim", False),
        ("gdmp:stride=18:sampler=posterior", False),
    ],
)
def test_a_stride_that_harms_the_sampler_gets_a_warning(name, warns, caplog):
    jaxpure.load_purifier(name, support.score)
    assert ("posterior sampler, which is designed for long steps" in caplog.text) == warns


@pytest.mark.slow
def test_the_warning_reaches_an_evaluations_result(caplog, without_checks):
    purify = jaxpure.diffusion_purifier(support.score, 40, stride=20)
    assert "A stride of 20 is too long for the euler sampler" in caplog.text
    named = {"coarse": purify}
    result = jaxpure.evaluate(named, support.logits, support.images(1), [0], gradient="classifier", iterations=1)
    assert result.warnings == [f"This warning concerns the purifier coarse. {caplog.messages[0]}"]
