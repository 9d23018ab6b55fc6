import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from jaxpure.kernels.normalization import Features, group_norm
from jaxpure.kernels.pallas_norm import pallas_group_norm
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.ncsnpp import NCSNpp, NCSNppConfig
from jaxpure.models.tuning import tuned
from tests.support import error

TRANSFORMS = {
    "value": lambda f, x: f(x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, 2 - x])),
    "second derivative": lambda f, x: jax.jvp(jax.grad(lambda x: jnp.sin(f(x)).sum()), (x,), (x * x,))[1],
}


@pytest.mark.parametrize(("groups", "width", "silu"), [(8, 96, True), (16, 64, False)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_interpreted_kernel_equals_the_plain_version(name, groups, width, silu):
    random = np.random.default_rng(0)
    x, scale, bias = (
        random.standard_normal(shape, np.float32) for shape in ((2, 16, 8, width), (1, width), (1, width))
    )
    options = {"scale": scale, "bias": bias, "groups": groups, "epsilon": 1e-6, "silu": silu}

    def fast(x):
        return pallas_group_norm(Features.of(x), interpret=InterpretGPUParams(), **options).values

    def plain(x):
        return group_norm(Features.of(x), **options).values

    assert "barrier" in str(jax.make_jaxpr(fast)(x))
    assert error(*(jax.jit(functools.partial(TRANSFORMS[name], f))(x + 1) for f in (fast, plain))) < 1e-5


@pytest.mark.slow
def test_a_half_precision_network_lowers_to_mosaic_for_cuda():
    shapes = NCSNpp(NCSNppConfig(image_size=16, widths=(128,), blocks=1, attention_levels=()))
    network = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
    score = ScoreModel(tuned(network, "bfloat16", ["pallas-norm"]))
    lanes = jax.jit(lambda score, x, s: jax.vmap(score)(x, s)).trace(score, jnp.zeros((3, 2, 16, 16, 3)), jnp.ones(3))
    assert "mosaic_gpu" in lanes.lower(lowering_platforms=("cuda",)).as_text()
