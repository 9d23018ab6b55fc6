"""The strided gradient against its formula, and against the exact one on every kind of chain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.sweeps import stored_chain
from jaxpure.names import Named
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.catalogue import options_of
from jaxpure.purifiers.cost import all_calls
from tests import support
from tests.purifiers.test_suite import network_for
from tests.support import curved_score, error

KEYS, X, WEIGHTS = jaxpure.image_keys(0, [0, 1]), support.images(2), support.images(2, 1) - 0.5


def mixture_score(x, s):
    """Exact for pixels that are ±0.4, give or take 0.2, so that the Jacobian depends on the state."""
    signal = jnp.exp(-0.1 * s - 9.95 * s**2)
    centre, variance = 0.4 * jnp.sqrt(signal), 0.04 * signal + 1 - signal
    return (centre * jnp.tanh(centre * x / variance) - x) / variance


@jax.jit
def value_and_gradient(purify):
    return jax.value_and_grad(lambda x: jnp.vdot(purify(KEYS, x), WEIGHTS))(X)


def chain(name, **defaults):
    network = network_for("oap") if name.startswith(("oap", "dual")) else None
    return options_of(Named.parse(name), defaults).make(as_pytree(mixture_score), network)


@pytest.mark.parametrize("sampler", ["euler", "posterior"])
def test_it_goes_back_over_the_real_states_by_the_long_steps_jacobian(sampler):
    purify = jaxpure.diffusion_purifier(curved_score, 100, sampler=sampler, stride=2)
    real = stored_chain(curved_score, purify.sampler, 100, KEYS, X)
    signal = np.exp(-0.1 * np.arange(101) / 1000 - 9.95 * (np.arange(101) / 1000) ** 2)
    (u,) = jax.vjp(to_images, real.final)[1](WEIGHTS)
    for t in range(10, 101, 10):
        v = 1 - signal[t] / signal[t - 10]
        (through_score,) = jax.vjp(lambda x, t=t: curved_score(x, t / 1000), real.states[(100 - t) // 2])[1](u)
        u = (u + v * through_score) / np.sqrt(1 - v)
    assert error(value_and_gradient(purify.strided(10))[1], 2 * np.sqrt(signal[100]) * u) < 1e-5


@pytest.mark.parametrize("name", ["diffpure", "damped:sampler=ddim", "gdmp:rounds=2:strength=6000"])
def test_it_is_exact_on_a_chain_of_ten_steps_a_round(name):
    purify = chain(name, horizon=47, stride=5)
    assert error(value_and_gradient(purify.strided(10))[1], value_and_gradient(purify)[1]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "damped:alpha=0.05:steps=75",
        "multi-round:rounds=25+100+3",
        "gdmp:rounds=2:strength=300",
        "ilvr",
        "diffpure",
        "diffusion:sampler=ddim:size=16",
        "dda:strength=0.01",
        "oap-guided",
        "dual-path:side=4",
    ],
)
def test_it_is_near_the_exact_one_on_a_long_chain(name):
    purify = chain(name, horizon=100)
    (value, exact), (same_value, strided) = value_and_gradient(purify), value_and_gradient(purify.strided(10))
    assert abs(same_value - value) < 1e-6
    assert 1e-4 < jnp.linalg.norm(strided - exact) / jnp.linalg.norm(exact) < 0.2


@pytest.mark.parametrize(("name", "forward", "back"), [("diffusion", 100, 10), ("multi-round:rounds=4+33", 37, 14)])
def test_it_makes_the_calls_that_it_declares(name, forward, back):
    calls = []

    def score(x, s):
        jax.debug.callback(lambda: calls.append(1))
        return mixture_score(x, s)

    purify = jaxpure.load_purifier(name, score).strided(10)
    jax.block_until_ready(value_and_gradient(purify))
    jax.effects_barrier()
    assert (len(calls), all_calls(purify, gradient=True)) == (forward + back, forward + 2 * back)
