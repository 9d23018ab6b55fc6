"""What every purifier must do, on small networks with random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpure
from jaxpure.errors import InputError
from jaxpure.models.energy import Energy, EnergyConfig
from jaxpure.models.restorer import Restorer, RestorerConfig
from jaxpure.names import Named
from jaxpure.protocols import as_pytree
from jaxpure.purifiers.catalogue import PURIFIERS, options_of
from jaxpure.purifiers.options import TrainedOptions
from tests import support

OPTIONS = {
    "multi-round": ["rounds=20+40"],
    "gdmp": ["rounds=2", "distance=ssim:rounds=1"],
    "diffusion": ["sampler=euler", "size=16"],
    "dual-path": ["side=4", "side=4:paths=network"],
    "disco": ["cascade=2"],
    "adp": ["steps=2:sigma=0.05"],
    "ebm": ["steps=3"],
    "lm": ["steps=2"],
    "scoreopt": ["form=n:steps=2"],
    "mimic": ["stride=250"],
    "freqpure": ["rounds=20+40:steps=2:radius=1"],
}
NAMES = [f"{name}:{options}".rstrip(":") for name in PURIFIERS for options in OPTIONS.get(name, [""])]


def network_for(name):
    if name == "ebm":
        return Energy(EnergyConfig(width=2, image_size=8), nnx.Rngs(0))
    if name == "adp":
        return as_pytree(lambda u: -jnp.tanh(u))
    network = Restorer(RestorerConfig(width=4, blocks=1, hidden=4, palettes=2, image_size=8), nnx.Rngs(0))
    network.start_as_identity()
    network.out.kernel.set_value(network.out.kernel.get_value().at[3].set(0.3))
    network.palettes.set_value(jax.random.uniform(jax.random.key(0), network.palettes.shape, jnp.float32))
    return network


def built(name, dtype=np.float32):
    settings = options_of(Named.parse(name), {"horizon": 40, "stride": 20})
    network = network_for(name.split(":")[0]) if isinstance(settings, TrainedOptions) else None
    return settings.make(as_pytree(support.curved_score), jax.tree.map(lambda x: x.astype(dtype), network))


@pytest.mark.parametrize("name", NAMES)
def test_shape_range_keys_and_batches(name):
    purify, keys, x = built(name), jaxpure.image_keys(0, [4, 5, 6]), np.clip(2 * support.images(3) - 0.5, 0, 1)
    y = np.asarray(purify(keys, x))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert 0 <= y.min() < y.max() <= 1
    assert np.array_equal(y, x) == (name == "none")
    np.testing.assert_array_equal(purify(keys, x), y)
    assert np.array_equal(purify(jaxpure.image_keys(1, [4, 5, 6]), x), y) != purify.random
    among_others = purify(jaxpure.image_keys(0, [6, 9, 8]), np.concatenate([x[2:], support.images(2, 1)]))
    np.testing.assert_allclose(among_others[0], y[2], atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if "dual-path" in name else name
        for name in NAMES
        if "mimic" not in name  # Its sign is given a derivative on purpose, which has a test of its own.
    ],
)
def test_the_gradient_matches_finite_differences(name):
    with jax.enable_x64():
        purify, keys = built(name, np.float64), jaxpure.image_keys(0, [0])
        x, v, w = (support.images(1, seed).astype(float) for seed in range(3))
        loss = jax.jit(jax.value_and_grad(lambda x: jnp.vdot(purify(keys, x), w - 0.5)))
        slope = (loss(x + 1e-7 * v)[0] - loss(x - 1e-7 * v)[0]) / 2e-7
        assert float(jnp.vdot(loss(x)[1], v)) == pytest.approx(float(slope), rel=1e-5)
        assert (slope == 0) == (name == "jpeg")


@pytest.mark.parametrize("name", [name for name, kind in PURIFIERS.items() if issubclass(kind, TrainedOptions)])
def test_no_purifier_runs_on_random_weights(name, tmp_path):
    """Nor do the package's own weights stand in for a folder that is missing."""
    weights = {"weights": tmp_path / "missing"} if PURIFIERS[name].shipped else {}
    with pytest.raises(InputError, match=f"jaxpure train {PURIFIERS[name].trained_by[0]} --out"):
        jaxpure.load_purifier(name, support.score, **weights)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gdpm", "Did you mean 'gdmp'"),
        ("gdmp:distanse=ssim", "Did you mean 'distance'"),
        ("multi-round:rounds=30;50", "such as 30x4"),
        ("jpeg:quality=0", "from 1 to 100"),
        ("none:sigma=1", "has no options"),
        ("lm:sigma=0.05", "spread.*less than sigma, which is 0.05"),
        ("scoreopt:form=n:spread=0.1", "0 in form n"),
    ],
)
def test_mistakes_are_named(name, message):
    with pytest.raises(InputError, match=message):
        jaxpure.load_purifier(name, support.score)
