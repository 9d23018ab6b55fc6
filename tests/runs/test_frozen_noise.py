"""A user's function that draws noise outside JAX, of which a compiled program would keep a single sample."""

import random

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import jaxpure
from jaxpure import blocks
from jaxpure.contracts.frozen_noise import has_user_code
from jaxpure.contracts.outputs import check_function, check_outputs
from jaxpure.protocols import as_pytree
from tests import support
from tests.support import flags

SHAPE = (support.SIZE, support.SIZE, 3)
GENERATOR, RANDOM_STATE = np.random.default_rng(0), np.random.RandomState(0)
UNSEEDED = "each time it is traced"


def check(purify):
    check_function("mine", as_pytree(purify), "purifier", SHAPE)


SOURCES = {
    "numpy": (lambda: np.random.standard_normal(SHAPE), "numpy.random"),
    "python": (random.random, "Python's random"),
    "torch": (lambda: torch.rand(SHAPE).numpy(), "torch"),
    "a Generator": (lambda: GENERATOR.normal(size=SHAPE), f"Generator|{UNSEEDED}"),
    "a RandomState": (RANDOM_STATE.rand, f"RandomState|{UNSEEDED}"),
    "an unseeded Generator": (lambda: np.random.default_rng().normal(size=SHAPE), UNSEEDED),
    "an unseeded number": (lambda: random.SystemRandom().random(), UNSEEDED),
    "an unseeded key": (lambda: jax.random.normal(jax.random.key(random.Random().getrandbits(31))), UNSEEDED),
    "a rare event": (lambda: np.random.rand() < 1e-9, "numpy.random"),
}


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "compiled"])
@pytest.mark.parametrize(("draw", "cause"), SOURCES.values(), ids=SOURCES)
def test_noise_from_outside_jax_is_refused_with_its_cause(draw, cause, wrap):
    with pytest.raises(jaxpure.InputError, match=f"^mine .*({cause}).*`keys` with jax.random"):
        check(wrap(lambda keys, x: x + draw()))


def test_a_rare_event_from_a_closed_over_generator_is_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(jaxpure.InputError, match="draws random numbers from a numpy.random.Generator"):
        check(lambda keys, x: x[:, :, ::-1] if generator.random() < 1e-9 else x)


def test_the_check_advances_a_generator_no_further_than_checking_the_outputs_does():
    def next_number(checking):
        generator = np.random.default_rng(0)
        checking(as_pytree(lambda keys, x: x + generator.random()))
        return generator.random()

    refused = next_number(lambda purify: pytest.raises(jaxpure.InputError, check, purify))
    assert refused == next_number(lambda purify: check_outputs("mine", purify, "purifier", SHAPE))


def reseeding(keys, x):
    np.random.seed(0)
    return x + np.random.rand()


def on_the_host(keys, x):
    return jax.pure_callback(lambda x: x + np.float32(np.random.rand()), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def filling_a_cache(keys, x, cache={}):  # noqa: B006
    if x.shape not in cache:
        cache[x.shape] = np.random.rand(*x.shape)
    return x + cache[x.shape]


ACCEPTED = {
    "keys": support.noisy,
    "a seeded constant": lambda keys, x: x + np.random.default_rng(1).normal(size=SHAPE) * np.nan,
    "a constant key": lambda keys, x: x + jax.random.normal(jax.random.key(0)) + jax.nn.relu(x),
    "the global generator, seeded": reseeding,
    "a callback": on_the_host,
    "a cached constant": filling_a_cache,
}


@pytest.mark.parametrize("purify", ACCEPTED.values(), ids=ACCEPTED)
def test_constants_keys_and_callbacks_are_accepted(purify):
    assert has_user_code(purify)
    assert check(purify) is None


def test_a_function_may_call_a_random_pytorch_module():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand(()) + np.random.rand()

    purify = jaxpure.load_purifier(Noisy(), in_torch=True)
    assert not has_user_code(purify)
    assert check(lambda keys, x: purify(keys, x)) is None


def test_our_own_networks_are_not_traced_again():
    score = jaxpure.load_score(support.tiny_score_file())
    ours = [
        jaxpure.load_classifier("demo-classifier"),
        jaxpure.diffusion_purifier(score, 3),
        jaxpure.load_purifier("jpeg"),
    ]
    assert not any(map(has_user_code, ours))
    assert has_user_code(blocks.chain(score, 3, guide))


def purifier(keys, x):
    return x + 0.03 * np.random.standard_normal(x.shape[1:])


def classifier(x):
    return support.logits(purifier(None, x))


def score(x, s):
    return -purifier(None, x)


def guide(x, step):
    return purifier(None, step.take(x)[0])


def guided(score, horizon=2):
    return blocks.chain(score, horizon, guide)


IN_PYTHON = {
    "a purifier": (purifier, support.logits),
    "a classifier": (None, classifier),
    "a score": (jaxpure.diffusion_purifier(score, 2), support.logits),
    "a guide": (guided(support.score), support.logits),
    "a guided score": (blocks.chain(score, 2, lambda x, step: step.take(x)[0]), support.logits),
}


@pytest.mark.parametrize(("purify", "logits"), IN_PYTHON.values(), ids=IN_PYTHON)
def test_evaluate_refuses_it(purify, logits):
    with pytest.raises(jaxpure.InputError, match="draws random numbers from numpy.random"):
        jaxpure.evaluate(purify, logits, support.images(2), [0, 1], iterations=1)


@pytest.mark.parametrize(
    ("command", "role", "name"),
    [
        ("evaluate", "purifier", "purifier"),
        ("evaluate", "purifier", "guided"),
        ("evaluate", "classifier", "classifier"),
        ("horizon", "purifier", "guided"),
        ("horizon", "score", "score"),
        ("certify", "classifier", "classifier"),
        ("purify", "purifier", "purifier"),
    ],
)
def test_a_command_refuses_it_before_any_work(command, role, name, cli, toy, tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    own = {role: f"{__name__}:{name}"}
    inputs = (tmp_path / "red.png", *flags(own)) if command == "purify" else (*flags(toy | own), "--images", 2)
    result = cli(command, *inputs, "--out", tmp_path / "out")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert f"{own[role]} draws random numbers from numpy.random" in " ".join(result.err.split())
