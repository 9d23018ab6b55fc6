"""The straight-through gradient of JAX functions, against closed forms and the gradients of unmasked twins."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxpure
from jaxpure import blocks
from jaxpure.attacks import straight_through as module
from jaxpure.attacks.straight_through import hides_gradient, straight_through
from jaxpure.purifiers.jpeg import JPEG
from tests import support

X, KEYS = jnp.asarray(support.images(2)), jaxpure.image_keys(0, [0, 1])
detach = lax.stop_gradient


def gradient(function, x=X):
    def weighted(x):
        output = function(x)
        return (output * np.random.default_rng(0).normal(size=output.shape).astype(np.float32)).sum()

    return jax.jit(jax.grad(weighted))(x)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * float(abs(theirs).max()))


def bits(x):
    return jnp.round(15 * x) / 15


def bits_by_hand(x):
    return x + detach(bits(x) - x)


def doubled_on_the_host(x):
    return jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


MASKED = {
    "round": (lambda x: bits(x[:, :, ::-1]), lambda x: x[:, :, ::-1]),
    "decimals": (lambda x: x.round(1), lambda x: x),
    "floor and ceil": (lambda x: jnp.floor(4 * x) + jnp.ceil(3 * x), lambda x: 7 * x),
    "trunc": (lambda x: jnp.trunc(9 * x - 4), lambda x: 9 * x),
    "sign": (lambda x: jnp.sign(x - 0.5), lambda x: x),
    "floor division": (lambda x: (x - 0.5) // 0.1, lambda x: 10 * x),
    "by an integer": (lambda x: 255 * x // 16, lambda x: 255 * x / 16),
    "by the image": (lambda x: 3 // x.mean(), lambda x: 3 / x.mean()),
    "divmod": (lambda x: sum(divmod(x, 0.25)), lambda x: 5 * x),
    "minus its remainder": (lambda x: x - x % 0.1, lambda x: x),
    "stop_gradient": (lambda x: detach(jnp.sin(x)), jnp.sin),
    "a detached maximum": (lambda x: x / detach(x.max()), lambda x: x / x.max()),
    "a hand-written estimator": (bits_by_hand, lambda x: x),
    "the true mean": (lambda x: bits(x) + (x - bits(x)).mean(), lambda x: x),
    "beside a callback": (lambda x: bits(x) + doubled_on_the_host(detach(x)), lambda x: x),
    "beside a cast": (lambda x: bits(x) + (255 * x).astype(jnp.uint8) / 255, lambda x: x),
}


@pytest.mark.parametrize(("masked", "twin"), MASKED.values(), ids=MASKED)
def test_a_masked_function_keeps_its_values_and_gets_its_twins_gradient(masked, twin):
    assert hides_gradient(masked, X)
    np.testing.assert_array_equal(jax.jit(straight_through(masked))(X), jax.jit(masked)(X))
    assert_close(gradient(straight_through(masked)), gradient(twin))


def step(x, rounding):
    return jnp.sin(rounding(x)) + 0.3 * x[:, ::-1]


def scanned(x, rounding, length=3):
    return lax.scan(lambda x, _: (step(x, rounding), None), x, length=length)[0]


NESTINGS = {
    "jit": lambda x, rounding: jax.jit(lambda x: step(x, rounding))(x),
    "scan": scanned,
    "a later iteration": lambda x, rounding: lax.fori_loop(
        0, 3, lambda _, carry: (x, carry[0], step(carry[1], rounding)), (jnp.zeros(x.shape),) * 3
    )[2],
    "map": lambda x, rounding: lax.map(lambda x: step(x, rounding), x),
    "cond": lambda x, rounding: lax.cond(x.mean() > 0, lambda: step(x, rounding), lambda: x),
    "checkpoint": lambda x, rounding: jax.checkpoint(lambda x: scanned(x, rounding))(x),
    "vmap": lambda x, rounding: jax.vmap(lambda x: scanned(x, rounding))(x),
    "an inner gradient": lambda x, rounding: jax.grad(lambda y: (jnp.sin(y) * rounding(x)).sum())(x),
}


@pytest.mark.parametrize("nested", NESTINGS.values(), ids=NESTINGS)
def test_rounding_is_found_inside_other_transformations(nested):
    assert hides_gradient(lambda x: nested(x, bits), X)
    assert not hides_gradient(lambda x: nested(x, jnp.tanh), X)
    assert_close(gradient(straight_through(lambda x: nested(x, bits))), gradient(lambda x: nested(x, bits_by_hand)))


@pytest.mark.parametrize("iterations", [0, 5, 1100])
def test_a_while_loop_gets_a_reverse_mode_derivative(iterations):
    def update(y, x, key):
        return y + 1e-3 * (jnp.sin(3 * y) * x + jax.random.normal(key))

    def masked(x):
        def body(carry):
            count, key, y = carry
            return count + 1, key, update(detach(y), x, jax.random.fold_in(key, count))

        return lax.while_loop(lambda carry: carry[0] < iterations, body, (0, KEYS[0], x))[2]

    def twin(x):
        return lax.fori_loop(0, iterations, lambda count, y: update(y, x, jax.random.fold_in(KEYS[0], count)), x)

    assert_close(gradient(straight_through(masked)), gradient(twin))


def test_each_entry_of_a_mapped_while_loop_has_its_own_length():
    doubling = jax.vmap(lambda x: lax.while_loop(lambda y: y < 10, lambda y: jnp.round(2 * y), x))
    slopes = jax.grad(lambda x: straight_through(doubling)(x).sum())(jnp.array([1.0, 3.0, 20.0]))
    assert slopes.tolist() == [16, 4, 1]


def test_a_checkpoint_still_stores_its_input_alone():
    def stored(function):
        return sum(leaf.size for leaf in jax.tree.leaves(jax.vjp(straight_through(function), X)[1]))

    def deep(x):
        return jnp.sin(jnp.sin(jnp.sin(bits(x))))

    assert stored(jax.checkpoint(deep)) == X.size < stored(deep)


@jax.custom_jvp
def with_its_own_rule(x):
    return jnp.round(x)


with_its_own_rule.defjvps(lambda change, *_: 3 * change)

UNMASKED = {
    "softmax": lambda x: jax.nn.softmax(50 * x) + jax.vmap(jax.nn.log_softmax)(x),
    "logsumexp": lambda x: jax.nn.logsumexp(x, 1) + jax.nn.logsumexp(x, 2, b=x),
    "kinks": lambda x: jax.nn.relu(x - 0.5) + abs(x - 0.5),
    "a remainder": lambda x: x % 0.3,
    "a custom rule": with_its_own_rule,
    "a rounded constant": lambda x: x * jnp.floor(detach(jnp.arange(3.0))),
    "a rounded condition": lambda x: jnp.where(jnp.round(x) > 0, x, -x),
    "a detached index": lambda x: x[detach(x).sum((1, 2, 3)).argmax()],
    "a cast": lambda x: x + jnp.round(255 * x).astype(jnp.uint8) / 255,
}


@pytest.mark.parametrize("function", UNMASKED.values(), ids=UNMASKED)
def test_a_function_that_hides_nothing_keeps_its_exact_gradient(function):
    assert not hides_gradient(function, jax.ShapeDtypeStruct(X.shape, X.dtype))
    np.testing.assert_array_equal(gradient(straight_through(function)), gradient(function))


def test_our_networks_and_chains_hide_nothing():
    x = jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.float32)
    assert not hides_gradient(jaxpure.load_classifier("demo-classifier"), x)
    score = jaxpure.load_score(support.tiny_score_file())
    sized = jax.ShapeDtypeStruct((2, score.image_size, score.image_size, 3), jnp.float32)
    assert not hides_gradient(jaxpure.diffusion_purifier(score, 3), KEYS, sized)


def test_it_works_on_traced_weights_inside_an_attacks_loops():
    def purify(scale, keys, x):
        rounded = lax.while_loop(lambda y: y.max() < 3, lambda y: 4 * bits(y), x)
        return scale * rounded + support.noisy(keys, jnp.zeros_like(x))

    def attack(purify, keys, x):
        def ascend(_, total):
            return total + lax.map(jax.grad(lambda x: straight_through(purify)(keys, x).sum()), x[None])[0]

        return lax.fori_loop(0, len(keys) + 0 * x.argmax(), ascend, 0 * x)

    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("images",)), PartitionSpec("images")
    sharded = jax.shard_map(attack, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows, check_vma=False)
    assert_close(jax.jit(sharded)(jax.tree_util.Partial(purify, 0.5), KEYS, X), np.full(X.shape, 2 * 0.5 * 4))


@pytest.mark.parametrize(("masked", "twin"), [(bits, bits_by_hand), (detach, lambda x: x)], ids=["rounds", "detaches"])
def test_the_gradient_passes_a_chains_guide(masked, twin):
    def chain(function):
        return blocks.chain(support.curved_score, 20, lambda x, step: function(step.take(x)[0]), stride=5)

    purify = chain(masked)
    assert hides_gradient(purify, KEYS, X)
    assert_close(gradient(lambda x: straight_through(purify)(KEYS, x)), gradient(lambda x: chain(twin)(KEYS, x)))


def test_jpeg_is_straight_through_the_identity_on_grey_images():
    """Without chroma to subsample, all that is left is a cosine transform and its inverse."""
    grey = 0.5 + (X[..., :1] - 0.5) / 3
    assert_close(gradient(lambda x: straight_through(JPEG(50))(KEYS, x), grey), gradient(lambda x: x, grey))


def test_the_docstring_examples():
    result = doctest.testmod(module)
    assert (result.attempted > 0, result.failed) == (True, 0)
