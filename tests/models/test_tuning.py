"""What users do with a loaded network in their own JAX programs, which the CPU kernel must not get in the way of."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxpure.models.adapters import ScoreModel
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.tuning import tuned
from jaxpure.purifiers.cost import parameters
from tests import support
from tests.support import error

X = support.images(2)
RANDOM = np.random.default_rng(0)
NETWORK = jax.tree.map(
    lambda leaf: RANDOM.standard_normal(leaf.shape, np.float32) / 4,
    DDPM(DDPMConfig(image_size=8, widths=(8,), blocks=0, attention_levels=(), groups=2)),
)


@jax.jit
def gradient(score, x):
    return jax.grad(lambda x: jnp.square(score(x, 0.3)).sum())(x)


def exported(score):
    program = jax.export.export(jax.jit(lambda x: gradient(score, x)))(X)
    assert "custom_call" not in program.mlir_module()
    return program.call(X)


def without_jit(score):
    with jax.disable_jit():
        return gradient(score, X)


def sharded(score):
    mesh, images = Mesh(np.array(jax.devices()), ("images",)), PartitionSpec("images")
    return jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=(PartitionSpec(), images), out_specs=images))(score, X)


def pickled(score):
    return gradient(pickle.loads(pickle.dumps(score)), X)


@pytest.mark.parametrize(
    "use", [*(pytest.param(use, marks=pytest.mark.slow) for use in (exported, without_jit)), sharded, pickled]
)
def test_a_tuned_network_still_works(use):
    assert error(use(ScoreModel(tuned(NETWORK))), gradient(ScoreModel(NETWORK), X)) < 1e-5


def test_packed_weights_are_no_parameters():
    inside_a_function = jax.tree_util.Partial(gradient, tuned(NETWORK))
    assert parameters(inside_a_function) == sum(leaf.size for leaf in jax.tree.leaves(NETWORK))
