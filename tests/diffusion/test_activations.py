"""Gradients that keep their activations: what they compute, how often they call the network, and when they keep."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from jaxpure import blocks
from jaxpure.attacks.defence import Defence
from jaxpure.checks.workload import bench_model
from jaxpure.devices import memory
from jaxpure.diffusion import activations
from jaxpure.diffusion.activations import keeping, kept_bytes, recomputing
from jaxpure.inputs.models import as_score
from jaxpure.names import Named
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.catalogue import options_of
from tests import support
from tests.purifiers.test_suite import NAMES, built, network_for
from tests.support import CountedScore, error

KEYS, X, WEIGHTS = jaxpure.image_keys(0, [0, 1]), support.images(2), support.images(2, 1) - 0.5
MIB = 2**20


def value_and_gradient(purify, context=contextlib.nullcontext):
    with context():
        return jax.block_until_ready(jax.jit(jax.value_and_grad(lambda x: jnp.vdot(purify(KEYS, x), WEIGHTS)))(X))


def chain(name, score, **defaults):
    network = network_for("oap") if name.startswith(("oap", "dual")) else None
    return options_of(Named.parse(name), defaults).make(as_pytree(score), network)


def test_a_short_chain_evaluates_its_network_once_a_step():
    score = CountedScore()
    purify = jaxpure.diffusion_purifier(score, 10)
    _, kept = value_and_gradient(purify)
    assert score.take() == (2 * 10, 2 * 10)
    _, recomputed = value_and_gradient(purify, blocks.recomputing)
    assert score.take() == (2 * 20, 2 * 10)
    assert error(kept, recomputed) < 1e-6


@pytest.mark.parametrize(
    ("name", "long_steps", "forward", "back"),
    [
        ("gdmp:rounds=2:strength=300", 3, 20, 6),
        pytest.param("diffpure", 10, 10, 10, marks=pytest.mark.slow),
        pytest.param("damped:sampler=ddim", 4, 10, 4, marks=pytest.mark.slow),
        pytest.param("multi-round:rounds=10+50", 5, 12, 7, marks=pytest.mark.slow),
        pytest.param("ilvr", 3, 10, 3, marks=pytest.mark.slow),
        pytest.param("dual-path:side=4", 5, 20, 20, marks=pytest.mark.slow),
    ],
)
def test_a_long_step_shares_the_real_steps_evaluation(name, long_steps, forward, back):
    score = CountedScore()
    purify = chain(name, score, horizon=50, stride=5).strided(long_steps)
    value, gradient = value_and_gradient(purify, keeping)
    assert score.take() == (2 * forward, 2 * back)
    assert purify.steps_to_keep == back
    same_value, same_gradient = value_and_gradient(purify, recomputing)
    assert score.take() == (2 * (forward + back), 2 * back)
    assert abs(value - same_value) < 1e-6
    assert error(gradient, same_gradient) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_purifier_has_the_same_gradient_either_way(name):
    with jax.enable_x64():
        purify, x = built(name, np.float64), X.astype(float)

        def gradient(context):
            with context():
                return jax.jit(jax.grad(lambda x: jnp.vdot(purify(KEYS, x), WEIGHTS)))(x)

        kept, recomputed = gradient(keeping), gradient(recomputing)
        # The noise is drawn, and rounded, in float32. JPEG's gradient is zero.
        np.testing.assert_allclose(kept, recomputed, rtol=0, atol=1e-7 * np.abs(recomputed).max(), equal_nan=False)


def wide_score(x, s):
    """A score whose gradient holds 24 MiB for each image. It is only traced."""
    return jnp.tanh(x[..., None] * jnp.arange(24 * MIB // (4 * support.N), dtype=x.dtype)).mean(-1)


def mebibytes_kept(purify, images=2):
    keys, x = jaxpure.image_keys(0, np.arange(images)), support.images(images)
    return round(kept_bytes(lambda given, x: given[0](given[1], x), (purify, keys), x) / images / MIB)


@pytest.mark.parametrize(
    ("name", "images", "device", "expected"),
    [
        ("diffusion:horizon=7", 2, 2**40, 7 * 24),
        ("diffusion:horizon=9", 2, 2**40, 0),
        ("diffusion:horizon=7", 2, 2**31, 7 * 24),
        ("diffusion:horizon=7", 4, 2**31, 0),
        ("multi-round:rounds=3x3", 2, 2**40, 0),
        pytest.param("dual-path:side=4:rounds=1x3", 2, 2**40, 6 * 24, marks=pytest.mark.slow),
        pytest.param("dual-path:side=4:rounds=2x3", 2, 2**40, 0, marks=pytest.mark.slow),
    ],
)
def test_it_keeps_no_more_than_the_batch_was_sized_for(name, images, device, expected, monkeypatch):
    """Batches are sized for 256 MiB an image, of which 192 are for keeping. A call takes a quarter of a device."""
    monkeypatch.setattr(memory, "device_bytes", lambda: device)
    assert mebibytes_kept(chain(name, lambda x, s: wide_score(x, s)), images) == expected


def test_weights_and_cheap_results_are_not_kept():
    def score(weights, x, s):
        return jax.nn.silu(jnp.concatenate([x, x], -1) @ weights) @ weights.T[:, :3]

    purify = jaxpure.diffusion_purifier(jax.tree_util.Partial(score, jnp.ones((6, 3000))), 5)
    products = 5 * 1000 * X.nbytes
    assert products < Defence(purify, support.logits).bytes_to_keep(X.shape) < 1.01 * products


def test_a_forward_pass_measures_nothing(monkeypatch):
    monkeypatch.setattr(activations, "kept_bytes", lambda *_: pytest.fail("The gradient was traced."))
    purify = jaxpure.diffusion_purifier(lambda x, s: jnp.tanh(x), 3)
    assert jax.eval_shape(purify, KEYS, X).shape == X.shape


def test_the_gradient_in_weights_that_a_compiled_function_has_closed_over():
    @jax.jit
    def loss(weight):
        return jnp.vdot(
            jaxpure.diffusion_purifier(lambda x, s: jnp.tanh(weight * x), 3)(KEYS, X.astype(float)), WEIGHTS
        )

    with jax.enable_x64():
        np.testing.assert_allclose(jax.grad(loss)(0.5), (loss(0.5 + 1e-6) - loss(0.5 - 1e-6)) / 2e-6, rtol=1e-5)


@pytest.mark.slow
def test_ten_steps_of_the_default_network_fit():
    purify = jaxpure.diffusion_purifier(as_score(bench_model("random-ddpm-cifar10")[0], "float32"), 10)
    assert Defence(purify, support.logits).bytes_to_keep((16, 32, 32, 3)) <= memory.activation_bytes((16, 32, 32, 3))
