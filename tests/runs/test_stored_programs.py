"""Programs and passed tests that later commands take from the cache. A stale entry would give a wrong number."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

from jaxpure.data.dataset import Dataset
from jaxpure.devices import program_folder as folder_module
from jaxpure.devices import program_keys, stored_programs
from jaxpure.devices.program_folder import program_folder
from jaxpure.devices.stored_programs import StoredJit, remembered, stored_path, stored_program
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.diffusion.sampler import Sampler
from jaxpure.errors import InputError
from jaxpure.evaluation.noise import keys_at
from jaxpure.inputs import classifier_guesses
from jaxpure.inputs.classifier_guesses import ClassifierTest
from jaxpure.inputs.user_functions import import_object
from jaxpure.models.adapters import Classifier, predict_all
from jaxpure.models.convnet import ConvNet, ConvNetConfig
from jaxpure.names import Named
from jaxpure.protocols import as_pytree
from jaxpure.runs.folder import RunFolder
from jaxpure.threats.base import ThreatModel
from jaxpure.threats.norms import threat_model
from tests import support

X = support.images(2)


@pytest.fixture
def folder(tmp_path):
    program_folder.open(tmp_path / "programs")
    yield tmp_path / "programs"
    program_folder.close()


def step(ball):
    """A step from black along X, as a new process would compute it."""
    return np.asarray(StoredJit(ThreatModel.step)(ball, 0 * X, 0 * X, X, 1.0))


def without_tracing(monkeypatch):
    monkeypatch.setattr(stored_programs, "_compile_into", lambda *_: pytest.fail("The program was traced again."))


def test_a_stored_program_runs_without_tracing_even_if_jaxs_cache_had_it(folder, monkeypatch):
    for _ in range(2):  # The second is read from JAX's cache, and could not be written again.
        jax.clear_caches()
        jax.jit(functools.partial(ThreatModel.step))(threat_model("l2", 0.1), 0 * X, 0 * X, X, 1.0)
    step(threat_model("l2", 0.1))
    step(threat_model("linf", 0.1))
    without_tracing(monkeypatch)
    np.testing.assert_allclose(
        step(threat_model("l2", 0.2)), 0.2 * X / np.sqrt((X**2).sum((1, 2, 3), keepdims=True)), rtol=1e-6
    )
    np.testing.assert_array_equal(step(threat_model("linf", 0.2)), np.float32(0.2))


def test_the_result_of_a_trace_is_remembered_for_its_options_and_forms(folder):
    results = iter(range(9))
    calls = [("a", X), ("a", X + 1), ("b", X), ("a", X[:1]), ("b", X)]
    assert [remembered(name, (x,), lambda: next(results)) for name, x in calls] == [0, 0, 1, 2, 1]


def test_a_damaged_program_is_replaced(folder, monkeypatch):
    step(threat_model("linf", 0.1))
    (entry,) = folder.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    np.testing.assert_array_equal(step(threat_model("linf", 0.1)), np.float32(0.1))
    assert entry.read_bytes() != content


def test_the_key_follows_all_that_a_trace_reads(folder, monkeypatch):
    def key(function=ThreatModel.step, ball=threat_model("l2", 0.1), x=X):  # noqa: B008
        return stored_path(function, (ball, x))

    keys = [
        key(),
        key(ThreatModel.allows),
        key(ball=threat_model("linf", 0.1)),
        key(ball=threat_model("l2", np.float32(0.1))),
    ]
    keys += [key(x=X[:1]), key(x=X.astype(np.float16)), key(Sampler("euler", 1)), key(Sampler("euler", 2))]
    with jax.default_matmul_precision("bfloat16"):
        keys.append(key())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(key())
    monkeypatch.setattr(program_folder, "source", "edited")
    keys.append(key())
    monkeypatch.setattr(program_keys, "_machine", lambda: "another")
    keys.append(key())
    assert len(set(keys) - {None}) == len(keys)
    assert key(ball=threat_model("l2", 0.5), x=X + 1) == keys[-1]  # Values are arguments of the program.


def test_the_source_digest_follows_each_file(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "_PACKAGE", tmp_path)
    (tmp_path / "kernels").mkdir()
    digests = [folder_module.source_digest()]
    for name, content in (("a.py", "1"), ("a.py", "2"), ("kernels/_built.so", "1"), ("kernels/_built.so", "2")):
        (tmp_path / name).write_text(content)
        digests.append(folder_module.source_digest())
    assert len(set(digests)) == len(digests)


def test_nothing_is_written_once_the_source_was_edited(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "source_digest", lambda: "edited")
    step(threat_model("linf", 0.1))
    assert not folder.exists()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Own:
    weight: float


def test_what_is_not_jaxpures_own_has_no_key(folder):
    def closure(x):
        return x * len(str(folder))

    functools.update_wrapper(closure, ThreatModel.step)
    del closure.__wrapped__
    assert stored_path(ThreatModel.step, (threat_model("l2", 0.1),))
    for function, argument in ((support.logits, X), (closure, X), (ThreatModel.step, Own(1.0))):
        assert stored_path(function, (argument,)) is None
    assert stored_path(ThreatModel.step, (as_pytree(support.logits),)) is None


def test_importing_a_users_code_ends_the_use_of_the_folder(folder):
    import_object(Named.parse("tests.support:logits"))
    assert stored_program(ThreatModel.step, (), (threat_model("l2", 0.1), X)) is None


def test_a_program_that_calls_lapack_is_not_stored(folder):
    inverse = stored_programs._compile_into(folder / "entry", jnp.linalg.inv, (), (2 * jnp.eye(2),))
    np.testing.assert_array_equal(inverse(2 * jnp.eye(2)), np.eye(2) / 2)
    assert not folder.exists()


@pytest.mark.parametrize("step", [2**31 - 1, np.array([3, 0])])
def test_the_hosts_keys_are_the_addressed_ones(step):
    ids, seed = np.array([5, 2**31 - 1], np.int32), 2**31 - 1
    ours, theirs = keys_at(seed, ids, Stream.SCORING, step), addressed(image_keys(seed, ids), Stream.SCORING, step)
    np.testing.assert_array_equal(jax.random.key_data(ours), jax.random.key_data(theirs))


def test_only_a_pass_is_remembered_and_only_for_the_same_weights_and_labels(folder, monkeypatch):
    none = (0.0,) * 3, (1.0,) * 3
    network = ConvNet(ConvNetConfig(pooled=(0, 2), classes=3, image_size=8), nnx.Rngs(0))
    logits, images, predictions = Classifier(network, *none), support.images(32), []

    def stand_in(_, x):
        """It is right only on images that are normalised to [-1, 1], if the labels are those of `mixed`."""
        predictions.append(len(x))
        return (np.arange(len(x)) % 3) * (x.min() < 0)

    def tested(labels):
        predictions.clear()
        test = ClassifierTest("net", logits, 3, Dataset.from_arrays("data", images, labels), 3)
        test.contest_normalisation(none, is_stated=False)
        return bool(predictions)

    assert classifier_guesses.predict_all is predict_all
    monkeypatch.setattr(classifier_guesses, "predict_all", stand_in)
    zeros, mixed = np.zeros(32, int), np.arange(32) % 3
    assert [tested(zeros), tested(zeros)] == [True, False]
    for _ in range(2):
        with pytest.raises(InputError, match="--mean"):
            tested(mixed)
    weight = jax.tree.leaves(nnx.state(network, nnx.Param), is_leaf=lambda node: isinstance(node, nnx.Param))[-1]
    weight.set_value(weight.get_value() + 1)
    assert tested(zeros)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "evaluate --purifier none,diffusion --attack pgd --iterations 1 --eot 1 --draws 2 --horizons 2",
        "trajectory --horizons 2 --iterations 1 --coupling shared",
        "certify --sigmas 0.25 --samples 16 --selection-samples 2",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_gives_the_same_records_from_stored_programs_as_without_them(tmp_path, monkeypatch, command):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    arguments = [*command.split(), "--classifier", "demo-classifier", "--data", "demo-images", "--images", "2"]
    arguments += ["--score", support.tiny_score_file()]
    changes = {
        "without": "from jaxpure.devices.program_folder import program_folder as f; f.open = lambda path: None",
        "cold": "pass",
        "warm": "from jaxpure.devices import stored_programs as s; del s._compile_into",
    }
    for name, change in changes.items():
        program = f"from jaxpure.evaluation import judge; judge.CHECKED_IMAGES = 0; {change}; import jaxpure.__main__"
        call = [sys.executable, "-c", program, *arguments, "--out", tmp_path / name]
        result = subprocess.run(call, capture_output=True, text=True, cwd=support.ROOT)
        assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "compiled" / "programs").iterdir())) > 1

    expected, *others = (RunFolder(tmp_path / name).records() for name in changes)
    for records in others:
        for name in expected.keys() - {"evaluate_cost"}:  # That one has seconds.
            pd.testing.assert_frame_equal(records[name], expected[name], check_exact=True)
