import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.diffusion.chain import denoise, reverse_noise
from jaxpure.diffusion.noise import Stream, direction
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.sweeps import stored_chain, sweep_program
from jaxpure.study.gains import gains_evaluations, tangent_ratios
from jaxpure.study.spectrum import band_energies
from tests import support

KEYS = jaxpure.image_keys(0, [0, 1])
VARIANCES = np.random.default_rng(0).uniform(0.002, 0.05, (8, 8, 3))
VARIANCES[2, 5, 1] = 9.0
DIAGONAL = support.gaussian_score(VARIANCES.astype(np.float32))
PUSH = np.random.default_rng(1).choice([-0.01, 0.01], (2, 8, 8, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def diagonal():
    x, counts = support.images(2), []
    options = {"probes": 64, "worst_at": (0.1, 0.5), "iterations": 10}
    result = jaxpure.gains(
        DIAGONAL,
        KEYS,
        x,
        100,
        attacked=x + PUSH,
        logits=support.logits,
        labels=[0, 2],
        progress=counts.append,
        **options,
    )
    assert sum(counts) == 2 * gains_evaluations(Sampler(), 100, *options.values(), attacked=True, margin=True)
    return result, np.stack([support.chain_gain(t, VARIANCES) for t in result.t])


def test_rms_gain_of_every_step(diagonal):
    result, exact = diagonal
    expected = np.sqrt(np.square(exact).mean((1, 2, 3)))
    np.testing.assert_array_equal(result.t, np.arange(100, 0, -1))
    np.testing.assert_allclose(result.rms, np.stack([expected] * 2, 1), rtol=0.04)


def test_worst_gain_and_direction(diagonal):
    result, exact = diagonal
    np.testing.assert_array_equal(result.worst_t, [90, 50])
    assert (result.worst > 1).all()
    np.testing.assert_allclose(result.worst, np.stack([exact[[10, 50], 2, 5, 1]] * 2, 1), rtol=1e-4)
    np.testing.assert_allclose(np.abs(result.worst_direction[:, :, 2, 5, 1]), 1, rtol=1e-4)
    np.testing.assert_allclose(result.worst_effect, exact[[10, 50], None] * result.worst_direction, atol=1e-5)
    assert result.worst_residual.max() < 1e-3


def test_gain_along_the_attack(diagonal):
    result, exact = diagonal
    carried = np.sqrt(np.square(PUSH * (exact[0] / exact)[:, None]).sum((2, 3, 4)))
    final = np.sqrt(np.square(PUSH * exact[0]).sum((1, 2, 3)))
    np.testing.assert_allclose(result.adversarial, final / carried, rtol=1e-4)
    np.testing.assert_allclose(result.adversarial_growth, carried / carried[0], rtol=1e-4)


def test_margin_gradient(diagonal):
    result, exact = diagonal
    purified = np.asarray(jaxpure.diffusion_purifier(DIAGONAL, 100)(KEYS, support.images(2)))
    for row, label in enumerate([0, 2]):
        rival = max({0, 1, 2} - {label}, key=lambda channel: purified[row, ..., channel].mean())
        at_output = 20 / 64 / 2 * (np.eye(3)[label] - np.eye(3)[rival]) * ((purified[row] > 0) & (purified[row] < 1))
        np.testing.assert_allclose(
            result.margin[:, row], np.sqrt(np.square(exact * at_output).sum((1, 2, 3))), rtol=1e-4
        )


@pytest.mark.slow
def test_band_gains_of_a_gaussian_that_is_diagonal_in_frequency():
    radius = np.hypot(np.fft.fftfreq(16)[:, None], np.fft.fftfreq(16))
    variances = np.where(radius < 0.25, 0.5, 0.01)[..., None]

    def score(x, s):
        return jnp.fft.ifft2(support.gaussian_score(variances)(jnp.fft.fft2(x, axes=(1, 2)), s), axes=(1, 2)).real

    bands = jaxpure.gains(score, KEYS, np.zeros((2, 16, 16, 3), np.float32), 50, probes=256).bands
    expected = [support.chain_gain(50, 0.5)] * 4 + [support.chain_gain(50, 0.01)] * 4
    np.testing.assert_allclose(np.sqrt(np.square(bands[0]).mean(0)), expected, rtol=0.06)


def test_tangents_are_the_limit_of_the_differences_directions():
    ratios = tangent_ratios(DIAGONAL, Sampler(), 40, (0.25, 0.75), KEYS, support.images(2), lambda _: None)
    for ratio, t in zip(ratios, (30, 10), strict=True):
        pushed = support.chain_gain(t, VARIANCES) * direction(KEYS, Stream.DIRECTION, t, support.images(2))
        np.testing.assert_allclose(ratio, np.sqrt(np.square(pushed).sum((1, 2, 3))), rtol=1e-5)


def test_gains_match_a_dense_jacobian_of_a_real_network():
    score, sampler = jaxpure.load_score(support.tiny_score_file()), Sampler(stride=50)
    keys, x = KEYS[:1], support.images(1)[:, :4, :4]
    chain = stored_chain(score, sampler, 200, keys, x)

    @jax.jit
    def jacobian(score, state):
        return jax.jacfwd(lambda x: denoise(score, sampler, chain.steps, x, reverse_noise(keys, x))[0])(state)

    _, values, directions = np.linalg.svd(np.asarray(jacobian(score, chain.states[0])).reshape(48, 48))
    result = jaxpure.gains(score, keys, x, 200, stride=50, probes=64, worst_at=(0.0,), iterations=20)
    assert result.worst[0, 0] == pytest.approx(values[0], rel=1e-4)
    assert abs(result.worst_direction.ravel() @ directions[0]) == pytest.approx(1, abs=1e-3)
    assert result.rms[0, 0] == pytest.approx(np.sqrt(np.square(values).mean()), rel=0.05)


def test_few_iterations_give_a_lower_bound_and_a_large_residual():
    rough = jaxpure.gains(DIAGONAL, KEYS, support.images(2), 100, worst_at=(0.1,), iterations=1)
    assert (rough.worst < 0.999 * support.chain_gain(90, 9.0)).all()
    assert rough.worst_residual.min() > 0.1


def test_memory_grows_by_one_state_a_step():
    def bytes_at(horizon):
        x = jnp.zeros((2, 32, 32, 3))
        chain = stored_chain(lambda x, s: jnp.sin(jnp.sin(x)), Sampler(), horizon, KEYS, x)
        use = (
            sweep_program(band_energies, backward=True)
            .lower(chain, x[None], np.zeros(1, int))
            .compile()
            .memory_analysis()
        )
        return (use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes) / x.nbytes

    assert bytes_at(110) - bytes_at(10) == pytest.approx(100, rel=0.02)
