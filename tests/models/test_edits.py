"""An edit of a loaded network's weights takes effect on every path."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import jaxpure
from jaxpure.checks.workload import with_random_weights
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.ddpm import DDPM, DDPMConfig
from jaxpure.models.layers import BatchNorm, Conv
from jaxpure.models.tuning import kernels_in, tuned
from tests import support
from tests.pytorch.modules import errors, shaken
from tests.support import error

X, CHANGE = np.random.default_rng(0).standard_normal((2, 2, 16, 16, 64), np.float32)


class Block(nnx.Module):
    """Wide enough for Winograd in XLA, with a batch norm that the convolution applies."""

    def __init__(self):
        self.conv, self.norm = Conv(64, 64, nnx.Rngs(0)), BatchNorm(64, nnx.Rngs(0))

    def __call__(self, x):
        return self.norm.after(self.conv, x)


def one_weight_in_place(block):
    block.conv.kernel[0, 1, 5, 9] = 2.0
    return block


def pruned_by_tree_map(block):
    return jax.tree.map(lambda leaf: jnp.where(abs(leaf) > 0.01, leaf, 0), block)


def updated(block):
    kernel = block.conv.kernel[...].at[1, 1].set(0)
    nnx.update(block, {"conv": {"kernel": kernel}, "norm": {"variance": jnp.full(64, 2.0)}})
    return block


@jax.jit
def values_and_derivatives(block):
    def loss(block, x):
        return jnp.square(block(x)).sum()

    change = jax.jvp(lambda x: block(x) ** 2, (X,), (CHANGE,))[1]
    return block(X), change, jax.grad(loss, 1)(block, X), jax.grad(loss)(block, X).conv.kernel[...]


@pytest.mark.parametrize("edit", [one_weight_in_place, pruned_by_tree_map, updated])
@pytest.mark.parametrize("kernel", ["fused-cpu", "winograd"])
def test_an_edit_gives_what_the_plain_path_gives(kernel, edit):
    fast = tuned(Block(), kernels=[kernel])
    assert kernels_in(fast)[0].startswith(kernel)
    before = values_and_derivatives(fast)
    fast, expected = edit(fast), values_and_derivatives(edit(Block()))
    assert min(map(error, before, expected)) > 1e-2
    assert max(map(error, values_and_derivatives(fast), expected)) < 1e-5
    assert error(fast(X), expected[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["fused-cpu", "winograd"])
def test_an_edit_inside_a_program_reaches_every_layer_of_a_chain(kernel):
    network = with_random_weights(DDPM(DDPMConfig(image_size=16, widths=(64,), blocks=1, attention_levels=(0,))))
    keys, x = jaxpure.image_keys(0, [0, 1]), (X[..., :3] / 8 + 0.5).clip(0, 1)

    @jax.jit
    def purified(score, factor):
        score = jax.tree.map(lambda leaf: leaf.ravel().at[leaf.size // 3].add(factor).reshape(leaf.shape), score)
        return jaxpure.diffusion_purifier(score, horizon=3)(keys, x)

    fast, expected = ScoreModel(tuned(network, kernels=[kernel])), purified(ScoreModel(network), 1.0)
    assert error(purified(fast, 1.0), expected) < 1e-5 < 1e-3 < error(purified(fast, 0.0), expected)


def test_a_translated_module_follows_its_own_leaves_and_not_the_users_module():
    torch.manual_seed(0)
    module = shaken(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten())).eval()
    logits, expected = jaxpure.load_classifier(module), copy.deepcopy(module)
    module[0].weight.data.zero_()
    # Before the first call, which compares the translation with the module as it was loaded.
    logits.network.weights.tensors["0.weight"].kernel[1, 0, 2, 3] = expected[0].weight.data[3, 2, 1, 0] = 5.0
    logits.network.weights.tensors["1.running_var"][1] = expected[1].running_var[1] = 9.0
    assert max(errors(logits, expected, support.images(2))) < 1e-5


@pytest.mark.slow
def test_resnet20_without_its_centre_taps_misclassifies_most_images():
    logits = jaxpure.load_classifier(support.shared("data/resnet20-12fca82f.th"))
    x, labels = jaxpure.load_data(str(support.shared("data/cifar10_test.npz")), 128)
    pruned = jax.tree.map(lambda w: w.at[1, 1].set(0) if w.shape[:2] == (3, 3) else w, logits)
    assert np.mean(pruned(x).argmax(1) == labels) < 0.3 < 0.85 < np.mean(logits(x).argmax(1) == labels)
