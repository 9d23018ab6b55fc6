"""A user's function that is wrong, fails or is edited."""

import importlib
import json
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpure.inputs.probes import probe, probes_agree
from jaxpure.protocols import as_pytree
from tests import support
from tests.support import flags

HORIZON = ("horizon", "--horizons", 2, "--iterations", 1, "--coupling", "shared")
EVALUATE = ("evaluate", "--horizons", 2, "--iterations", 1, "--eot", 1, "--draws", 1, "--gradient", "classifier")
TINY_DISCO = ("train", "disco", "--width", 4, "--blocks", 1, "--hidden", 4, "--steps", 1, "--batch", 2)
HEADS = {"score": "lambda x, s:", "classifier": "lambda x:", "purifier": "lambda keys, x:"}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes the module `mine`, with one function on its fourth line, and gives the flag that names it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(role, body):
        imports = "import jax, jax.numpy as jnp\nimport numpy as np\nfrom tests import support\n"
        (tmp_path / "mine.py").write_text(f"{imports}own = {HEADS[role]} {body}\n")
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return {role: "mine:own"}

    yield write
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("role", "body", "message"),
    [
        ("classifier", "(x.mean((1, 2)), x)", "returns a tuple for a test batch of 5 images"),
        (
            "classifier",
            "x.mean((1, 2))[:1]",
            "float32 of shape (1, 3) for a test batch of 5 images, but logits(x) must",
        ),
        ("classifier", "x.mean((1, 2)).squeeze()", "shape (3,) for a test batch of 1 image"),
        ("classifier", "np.asarray(x).mean((1, 2))", "Use jax.numpy instead of NumPy"),
        ("classifier", "x.mean((1, 2)) @ jnp.ones((4, 4))", "mine.py, line 4: own = lambda x: x.mean"),
        ("classifier", "x +", "mine.py, line 4"),
        ("score", "None", "returns None"),
        ("score", "-x[:1]", "of shape (5, 8, 8, 3)"),
        ("purifier", "(255 * x).astype('uint8')", "returns uint8"),
        ("purifier", "x if x.max() > 1 else undefined", "line 4: own = lambda keys, x: x if"),
    ],
)
def test_a_wrong_function_is_refused_before_any_work(role, body, message, mine, cli, toy, tmp_path):
    result = cli(*EVALUATE, *flags(toy | mine(role, body)), "--images", 2, "--out", tmp_path / "out")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert message in result.err


def test_a_later_error_shows_the_users_line(mine, cli, toy, tmp_path):
    own = mine("classifier", "support.logits(x) * {1: 1, 4: 1, 5: 1}[len(x)]")
    result = cli(*HORIZON, *flags(toy | own), "--images", 2, "--out", tmp_path / "out")
    assert result.status == 1
    assert "KeyError: 2\n" in result.err
    assert "mine.py, line 4" in result.err


@pytest.mark.parametrize("value", ["jnp.nan", "jnp.inf"])
@pytest.mark.parametrize("command", ["horizon", "purify", "train"])
def test_logits_that_are_not_finite_name_their_image(command, value, mine, cli, toy, tmp_path):
    images = support.images(4)
    images[2] = 1
    np.savez(tmp_path / "data.npz", images=images, labels=[0, 1, 2, 0])
    Image.new("RGB", (8, 8), "white").save(tmp_path / "white.png")
    own = mine("classifier", f"jnp.where(x.mean((1, 2)) > 0.95, {value}, support.logits(x))")
    arguments = {
        "horizon": (*HORIZON, "--score", toy["score"], "--data", tmp_path / "data.npz", "--images", 4),
        "purify": ("purify", tmp_path / "white.png", "--purifier", "none"),
        "train": (*TINY_DISCO, "--data", tmp_path / "data.npz"),
    }
    result = cli(*arguments[command], *flags(own), "--out", tmp_path / "out")
    assert result.status == 1
    assert f"{'white.png' if command == 'purify' else 'image 2'} are not finite" in result.err


def test_logits_that_fail_only_after_purifying_are_not_class_0(mine, cli, toy, tmp_path):
    own = mine("classifier", "jnp.where(x.max((1, 2)) > 0.95, jnp.nan, support.logits(x))")
    result = cli(
        *HORIZON, *flags(toy | own), "--horizons", 400, "--stride", 200, "--images", 2, "--out", tmp_path / "o"
    )
    assert result.status == 1
    assert "logits for image 0 are not finite" in result.err


@pytest.mark.parametrize(
    ("role", "command", "body", "rounded", "edited"),
    [
        ("classifier", HORIZON, "20 * x.mean((1, 2))", "(x * 20).mean(1).mean(1)", "20 * x[:, 1:].mean((1, 2))"),
        ("score", HORIZON, "-x", "-x * 3 / 3", "-x * (1 + (s < 0.05))"),
        (
            "purifier",
            EVALUATE,
            "support.noisy(keys, x)",
            "support.noisy(keys, x) + 1e-7",
            "support.noisy(keys[::-1], x)",
        ),
    ],
)
def test_an_edited_function_is_refused(role, command, body, rounded, edited, mine, cli, toy, tmp_path):
    def run(body, images):
        return cli(*command, *flags(toy | mine(role, body)), "--images", images, "--out", tmp_path / "out")

    assert run(body, 2).status == 0
    refused = run(edited, 4)
    assert refused.status == 2
    assert f"the {role}" in refused.err
    assert "gives different outputs" in refused.err
    assert run(rounded, 4).status == 0


@pytest.mark.slow
def test_an_edited_classifier_is_refused_by_a_training(mine, cli, toy, tmp_path):
    command = (*TINY_DISCO, "--data", toy["data"], "--images", 4, "--iterations", 1, "--out", tmp_path / "out")
    assert cli(*command, *flags(mine("classifier", "support.logits(x)"))).status == 0
    assert "gives different outputs" in cli(*command, *flags(mine("classifier", "-support.logits(x)"))).err


def test_the_probe_is_part_of_the_format():
    """As run folders of format 1 store it."""
    stored = json.loads((support.ROOT / "tests/formats/probes-1.json").read_text())
    for role, function in (("score", support.score), ("classifier", support.logits), ("purifier", support.noisy)):
        assert probes_agree(stored[role], probe(as_pytree(function), role, (8, 8)))


def test_an_attack_that_is_not_finite_blocks_nothing(mine, cli, toy, tmp_path):
    """The root's gradient below 0.1 is NaN, and only the last image has so dark a pixel."""
    images = support.images(4)
    images[3, 0, 0] = 0
    np.savez(tmp_path / "data.npz", images=images, labels=images.mean((1, 2)).argmax(1))

    def run(body):
        settings = (
            toy | mine("classifier", f"support.logits(x) + 0 * {body}[:, 0, 0]") | {"data": tmp_path / "data.npz"}
        )
        return cli(*HORIZON, *flags(settings), "--budget", 0.001, "--images", 4, "--batch", 2, "--out", tmp_path / "o")

    failed = run("jnp.where(x > 0.1, jnp.sqrt(x - 0.1), 0)")
    assert failed.status == 1
    assert "not finite in the attack on image 3" in failed.err
    finished = set((tmp_path / "o" / "records").iterdir())
    assert run("jax.lax.stop_gradient(x)").status == 0
    assert finished < set((tmp_path / "o" / "records").iterdir())
    assert list(pd.read_csv(tmp_path / "o" / "horizon.csv").images) == [4]
