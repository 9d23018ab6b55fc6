import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpure
from tests import support

X, KEY = support.images(3), jax.random.key(0)
GLOBAL = np.random.default_rng(0)


def sound(key, x):
    return jnp.tanh(x + 0.1 * jax.random.normal(key, x.shape))


def invents_a_path(key, x):
    constant = jax.lax.stop_gradient
    return sound(key, x) + 5 * (x.mean() - constant(x.mean()))


@pytest.mark.parametrize(
    ("purify", "predictions"),
    [
        (sound, (True, True, True)),
        (lambda key, x: sound(key, x) + 0.1 * GLOBAL.standard_normal(x.shape), (False, False, False)),
        (lambda key, x: sound(key, x).astype(jnp.bfloat16), (True, False, None)),
        (lambda key, x: sound(key, x) + jax.lax.stop_gradient(x[:, ::-1]) / 2, (True, True, False)),
        (lambda key, x: jax.lax.stop_gradient(sound(key, x)), (True, True, False)),
        (invents_a_path, (True, True, False)),
        (lambda key, x: np.tanh(np.asarray(x)), (True, True, False)),
    ],
    ids=["sound", "global noise", "half precision", "dropped path", "no gradient", "invented path", "numpy"],
)
def test_each_fault_is_found(purify, predictions):
    report = jaxpure.audit(purify, KEY, X)
    found = (report.shares_noise, report.resolves_epsilon, report.gradient_matches)
    assert [a for a, b in zip(found, predictions, strict=True) if b is not None] == [
        b for b in predictions if b is not None
    ]
    assert str(report).count("FAIL") == found.count(False)


def test_the_floor_is_that_of_rounding_to_a_grid():
    grid = 2.0**-18
    report = jaxpure.audit(lambda key, x: jnp.round(x / grid) * grid, jax.random.PRNGKey(0), X)
    assert report.rounding_floor == pytest.approx(grid * (2 * support.N / 12) ** 0.5, rel=0.15)
    assert report.signal == pytest.approx(1e-3, rel=0.01)
    assert report.key_gap == 0
