"""The precision that each kind of device gets, and that float32 is true in users' own code."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxpure
from jaxpure.checks import bench
from jaxpure.checks.settings import BenchSettings
from jaxpure.inputs.environment import environment
from jaxpure.inputs.precision import resolve
from jaxpure.models.layers import Dense
from jaxpure.models.tuning import tuned
from jaxpure.protocols import true_float32
from jaxpure.training import folder
from jaxpure.training.settings import ClassifierTraining
from tests import support
from tests.hardware import use_gpu

KEYS, X, LABELS = jaxpure.image_keys(0, [0, 1]), support.images(2), np.array([0, 1])
WORKS = ("chains", "derivatives", "shared trajectory", "shared injection")


@pytest.mark.parametrize(
    ("architecture", "chains", "gradients"),
    [
        ("6.0", "float32", "float32"),
        ("7.0", "float16", "float32"),
        ("7.5", "float16", "float32"),
        ("8.0", "bfloat16", "bfloat16"),
        ("12.0", "bfloat16", "bfloat16"),
        ("gfx1030", "float32", "float32"),
        ("gfx90a", "bfloat16", "bfloat16"),
    ],
)
def test_a_gpu_gets_only_formats_that_it_has(architecture, chains, gradients, monkeypatch, caplog):
    use_gpu(monkeypatch, architecture)
    assert [resolve("auto", work, "gpu") for work in WORKS] == [chains, gradients, "float32", "float32"]
    assert folder._precision(ClassifierTraining(), None) == gradients
    assert resolve("bfloat16", "chains", "gpu") == "bfloat16"
    assert ("only emulates bfloat16" in caplog.text) == (chains != "bfloat16")


def test_the_benchmark_learns_the_gpu_from_its_survey(monkeypatch):
    """Its own process must leave the device to those that it starts."""
    use_gpu(monkeypatch, "7.5")
    facts = environment(()) | {"image_size": 32}
    monkeypatch.setattr(jax, "local_devices", pytest.fail)
    assert {each.precision for each in bench.workloads(BenchSettings(tasks="latency"), facts)} == {"float16"}


def precisions_on_accelerators(function, *arguments):
    """The precision of each product and convolution, in the program for CUDA and TPU."""
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {"HIGHEST" if "HIGHEST" in line else "DEFAULT" for line in lines}


def mixing_score(x, s):
    return -jax.lax.conv(x @ jnp.eye(3), jnp.ones((support.SIZE, support.SIZE, 1, 1)), (1, 1), "SAME")


def test_a_plain_function_is_true_float32_in_the_callers_own_program():
    assert precisions_on_accelerators(mixing_score, X, 0.1) == {"DEFAULT"}
    purify = jaxpure.diffusion_purifier(mixing_score, 2)
    assert precisions_on_accelerators(jax.grad(lambda x: jnp.square(purify(KEYS, x)).sum()), X) == {"HIGHEST"}
    assert precisions_on_accelerators(jaxpure.load_classifier("tests.support:curved_logits"), X) == {"HIGHEST"}


def test_half_precision_layers_keep_their_speed_under_true_float32():
    with true_float32():
        assert precisions_on_accelerators(tuned(Dense(3, 4, nnx.Rngs(0)), "bfloat16").__call__, X) == {"DEFAULT"}


class Seen(BaseException):
    """Ends a job at the first call of the user's code, with the precision that a product gets there."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Watching:
    """A callable pytree, as a Flax module is."""

    def __call__(self, *arguments):
        (product,) = jax.make_jaxpr(lambda a: jax.lax.dot(a, a))(np.eye(2, dtype=np.float32)).eqns
        raise Seen(product.params["precision"])


WATCHING = Watching()
CALLS = {
    "evaluate": lambda out: jaxpure.evaluate(None, WATCHING, X, LABELS),
    "run": lambda out: jaxpure.run("injection", out, score=WATCHING, data=X, coupling="shared"),
    "pgd": lambda out: jaxpure.pgd(WATCHING, X, LABELS),
    "gains": lambda out: jaxpure.gains(WATCHING, KEYS, X, 2),
    "audit": lambda out: jaxpure.audit(WATCHING, KEYS, X),
    "to_torch": lambda out: jaxpure.to_torch(WATCHING)(torch.zeros(1, 3, 8, 8)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_pytree_is_true_float32_in_each_public_function(name, tmp_path):
    with pytest.raises(Seen, match="HIGHEST"):
        CALLS[name](tmp_path)
    assert jax.config.jax_default_matmul_precision is None


def test_a_pytree_is_true_float32_in_a_command(cli, toy, tmp_path):
    job = toy | {"score": "tests.inputs.test_precision:WATCHING", "images": 1, "out": tmp_path / "run"}
    with pytest.raises(Seen, match="HIGHEST"):
        cli("injection", *support.flags(job))


def test_to_torch_takes_a_handwritten_backward_pass_in_true_float32():
    passing = jax.custom_vjp(lambda x: x)
    passing.defvjp(lambda x: (x, None), WATCHING)
    with pytest.raises(Seen, match="HIGHEST"):
        jaxpure.to_torch(lambda keys, x: passing(x))(torch.zeros(1, 3, 8, 8, requires_grad=True)).sum().backward()
