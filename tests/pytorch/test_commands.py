"""PyTorch modules by name, in each command."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests import support
from tests.processes import Command
from tests.runs.test_user_functions import EVALUATE, HORIZON, TINY_DISCO
from tests.support import flags

MODULES = "tests.pytorch.modules"
IN_TORCH = {"score": f"{MODULES}:score", "classifier": f"{MODULES}:Brightest"}


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    """Writes a file outside the import path, which imports its neighbour, and gives its path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "neighbour.py").write_text(f"import torch\nfrom {MODULES} import *\n")

    def write(text):
        for name in [name for name in sys.modules if name.startswith("own-models_")]:
            del sys.modules[name]
        (folder / "own-models.py").write_text(f"from neighbour import *\n{text}\n")
        return folder / "own-models.py"

    yield write
    sys.modules.pop("neighbour", None)


@pytest.mark.slow
def test_a_study_gives_the_numbers_of_the_same_models_in_jax(cli, toy, tmp_path):
    tables = []
    for index, (models, *more) in enumerate([({},), (IN_TORCH,), (IN_TORCH, "--in-torch")]):
        out = tmp_path / str(index)
        arguments = ("--horizons", 40, "--iterations", 2, "--coupling", "shared", "--control-images", 0, "--images", 3)
        result = cli("trajectory", *flags(toy | models), *arguments, *more, "--out", out)
        assert result.status == 0, result.err
        tables.append(pd.read_csv(next(out.rglob("trajectory.csv"))).select_dtypes("number"))
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_an_evaluation_of_a_files_purifier_resumes_and_notices_an_edit(own_file, cli, toy, tmp_path):
    def evaluate(definition, *more):
        path = own_file(f"def make():\n    return {definition}")
        models = toy | {"classifier": f"{MODULES}:logits", "purifier": f"none,{path}:make"}
        arguments = ("--attack", "pgd", "--iterations", 2, "--eot", 1, "--draws", 2, "--budget", 0.1, "--images", 3)
        return cli("evaluate", *flags(models), *arguments, *more, "--out", tmp_path / "out")

    assert evaluate("Noising()").status == 0
    table = pd.read_csv(next((tmp_path / "out").rglob("evaluate.csv"))).query("scoring == 'mean' and attack == 'pgd'")
    assert (len(table), table.clean.min() > 0.8, table.robust.max()) == (2, True, 0)
    assert evaluate("Noising()").status == 0
    # PyTorch's draws are not JAX's.
    for changed in (evaluate("Noising()", "--in-torch"), evaluate("Of(lambda _, x: x + torch.rand_like(x) / 9)")):
        assert (changed.status, "now gives different outputs on fixed test inputs" in changed.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("make = lambda: Of(lambda _, x: x.lgamma().mean((2, 3)))", "calls lgamma()"),
        (
            "def make():\n    return 3",
            "returned an int. It has no required arguments, so it was called as a factory, "
            "which must return a torch.nn.Module",
        ),
        ("def make():\n    return torch.load('absent.pt')", "own-models.py, line 3: return torch.load"),
        ("made = Brightest()", "has no attribute 'make'"),
    ],
)
def test_a_refusal_comes_before_any_work(text, message, own_file, cli, toy, tmp_path):
    result = cli(
        *HORIZON, *flags(toy | {"classifier": f"{own_file(text)}:make"}), "--out", tmp_path / "out", "--images", 2
    )
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert message in result.err


def test_a_file_that_is_not_there_and_code_where_a_checkpoint_belongs(cli, toy, tmp_path):
    result = cli(*EVALUATE, *flags(toy | {"purifier": "absent.py:make"}), "--out", tmp_path / "out")
    assert (result.status, "The file absent.py does not exist" in result.err) == (2, True)
    result = cli("convert", f"{MODULES}:logits", "--out", tmp_path / "out")
    assert (result.status, "refers to Python code, but a checkpoint" in result.err) == (2, True)


@pytest.mark.parametrize("command", [("sensitivity",), ("injection", "--method", "tangent")])
def test_commands_that_need_tangents_refuse_a_score_in_torch(command, cli, toy, tmp_path):
    result = cli(*command, *flags(toy | IN_TORCH), "--in-torch", "--images", 2, "--out", tmp_path / "out")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert f"needs forward-mode derivatives of the score, which are not available while {MODULES}:score" in result.err
    assert command[-1] in result.err


def test_an_error_in_a_later_call_back_shows_the_users_line(own_file, cli, toy, tmp_path):
    path = own_file("fussy = Of(lambda _, x: {1: x, 3: x, 4: x}[len(x)].mean((2, 3)))")
    models = toy | {"classifier": f"{path}:fussy"}
    result = cli(*HORIZON, *flags(models), "--in-torch", "--images", 2, "--out", tmp_path / "out")
    assert (result.status, "Traceback" in result.err) == (1, False)
    assert "failed in PyTorch. KeyError: 2\n" in result.err
    assert "own-models.py, line 2" in result.err


def test_the_flag_is_marked_as_unused_without_a_module(cli, toy, tmp_path):
    assert cli(*HORIZON, *flags(toy), "--in-torch", "--images", 2, "--out", tmp_path).status == 0
    assert json.loads((tmp_path / "run.json").read_text())["unused"]["in_torch"] is True


@pytest.mark.parametrize("more", [(), ("--in-torch",)])
def test_purify(more, own_file, cli, tmp_path):
    pixels = np.tile(np.uint8([200, 100, 50]), (8, 8, 1))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    models = {"purifier": f"{own_file('swap = Of(lambda _, x: x.flip(1))')}:swap", "classifier": f"{MODULES}:logits"}
    result = cli("purify", tmp_path / "a.png", *flags(models), *more, "--out", tmp_path / "out")
    assert re.search(r"a\.png\W+0\W+2", result.out), result.out + result.err
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / "a.png"), pixels[..., ::-1])


def test_parity_compares_a_module_with_its_translation(own_file, cli):
    path = own_file("off = Of(lambda _, x: x.mean((2, 3)) + 0.01 * torch.compiler.is_exporting())")
    passed, failed = (cli("parity", "--classifier", name) for name in (f"{MODULES}:logits", f"{path}:off"))
    assert (passed.status, "input gradient" in passed.out) == (0, True)
    assert (failed.status, "1.0e-02" in failed.out) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--in-torch",)])
def test_training_against_a_module(more, cli, toy, tmp_path):
    models = {"classifier": f"{MODULES}:logits", "data": toy["data"]}
    assert cli(*TINY_DISCO, *flags(models), "--iterations", 1, *more, "--out", tmp_path).status == 0
    assert json.loads((tmp_path / "training.json").read_text())["classifier"]["architecture"] == "PyTorch module"


@pytest.mark.slow
def test_tangents_through_a_translated_score(cli, toy, tmp_path):
    arguments = ("--method", "tangent", "--horizons", 10, "--positions", 0.5, "--images", 2)
    assert cli("injection", *flags(toy | IN_TORCH), *arguments, "--out", tmp_path).status == 0
    table = pd.read_csv(next(tmp_path.rglob("injection.csv")))
    np.testing.assert_allclose(table.ratio, support.chain_gain(5), rtol=1e-4)


@pytest.mark.slow
def test_the_benchmark_times_a_module_on_both_sides(cli, tmp_path):
    arguments = ("--tasks", "sample", "--batch", 2, "--image-size", 8, "--against", "torch", "--out", tmp_path)
    result = cli("bench", "--score", f"{MODULES}:FilteredUNet", *arguments)
    assert result.status == 0, result.err
    assert set(pd.read_csv(tmp_path / "bench.csv").implementation) == {"jaxpure", "torch-eager", "torch-best"}


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--in-torch",)])
def test_devices_that_call_at_once_give_one_devices_attack(more, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(Command, "folder", tmp_path)
    models = toy | {"classifier": f"{MODULES}:PreActResNet", "purifier": f"{MODULES}:Noising"}
    models |= {"attack": "pgd", "norm": "l2"}
    arguments = ("evaluate", *flags(models), "--iterations", 1, "--eot", 2, "--draws", 2, "--images", 8)
    for devices in (1, 4):
        Command(*arguments, *more, "--out", tmp_path / str(devices), devices=devices).succeed()
    one, four = (np.load(next((tmp_path / name).rglob("*.npz")))["images"] for name in "14")
    np.testing.assert_allclose(four, one, atol=1e-5)
    assert abs(one - np.load(toy["data"])["images"][:8]).max() > 0.01
