"""A bad flag is refused before any model is loaded, in every command."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

from jaxpure.checkpoints import loading
from jaxpure.data.cropping import Cropped
from jaxpure.inputs.opening_steps import Opening
from jaxpure.runs.run import Run
from tests import support

MODELS = "--classifier demo-classifier --score net.pth --data data.npz"
EVALUATE = f"evaluate {MODELS} --images 4"
PURIFY = "purify a.png --classifier demo-classifier --score net.pth"
TRAIN = "train disco --classifier demo-classifier --data data.npz --batch 2"


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    """Runs a command among a few files, and gives its message. Reading any checkpoint fails the test."""
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", images=support.images(6), labels=np.arange(6) % 3)
    np.save("unlabelled.npy", support.images(2))
    for name in ("net.pth", "own.py"):
        (tmp_path / name).touch()
    Image.new("RGB", (8, 8)).save("a.png")
    for reader in ("from_file", "restore_model"):
        monkeypatch.setattr(loading, reader, lambda *_: pytest.fail("A model was loaded."))

    def run(command):
        result = cli(*shlex.split(command), *([] if "--out" in command or "parity" in command else ["--out", "new"]))
        assert result.status == 2, result.err
        return result.err

    return run


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{EVALUATE} --score nowhere.pth", "nowhere.pth is not a file"),
        (f"{EVALUATE} --score nowhere.py:score", "The file nowhere.py does not exist"),
        (f"{EVALUATE} --score nowhere.models:score", "No module named 'nowhere'"),
        (f"{EVALUATE} --score tests.support:mistyped", "has no attribute 'mistyped'"),
        (f"{EVALUATE} --score own.py:score --heads 2", "Leave out --heads"),
        (f"{EVALUATE} --schedule cosin", "Did you mean 'cosine'"),
        (f"{EVALUATE} --schedule sub-vp --prediction v", "Leave out --prediction"),
        (f"{EVALUATE} --heads 2 --head-width 8", "Give either --heads or --head-width"),
        (f"{EVALUATE} --mean 125", "pixel scale"),
        (f"{EVALUATE} --images 7", "has 6 images, which is too few to select 7"),
        (f"{EVALUATE} --crop 16 --offset 3", "too few to select 4 from offset 3"),
        (f"{EVALUATE} --classes 5", "does not have any image of class 5"),
        (f"{EVALUATE} --class-order torchvision", "needs one folder for each class"),
        (f"{EVALUATE} --data unlabelled.npy --images 2", "does not have labels"),
        (f"{EVALUATE} --attack tests.support:logits", "cannot be called as attack"),
        (f"{EVALUATE} --attacked nowhere.npz", "nowhere.npz is not an .npz"),
        (f"{EVALUATE} --attacked unlabelled.npy", "holds only 2 attacked images, but 4 are selected"),
        (f"{EVALUATE} --purifier jpeg --gradient adjoint", "applies only to diffusion chains"),
        (f"{EVALUATE} --purifier disco:weights=net.pth --attack diffattack", "needs a diffusion chain"),
        (f"{EVALUATE} --purifier disco:weights=net.pth --data nowhere.npz", "nowhere.npz is not a file"),
        (f"{EVALUATE} --quantize --norm l2 --budget 0.004", "rounding to 8 bits alone"),
        (f"{EVALUATE} --out a.png/run", "a.png is not a folder"),
        (f"horizon {MODELS} --images 7", "too few to select 7"),
        (f"injection {MODELS} --images 2 --schedule cosin", "Did you mean 'cosine'"),
        (f"certify {MODELS} --skip 3 --offset 2", "too few for --offset 2"),
        (f"{PURIFY} nowhere.png", "nowhere.png does not exist"),
        (f"{PURIFY} --out .", "is not empty"),
        (f"{PURIFY} --out a.png/results", "a.png is not a folder"),
        (f"{PURIFY} --schedule cosin", "Did you mean 'cosine'"),
        (f"{TRAIN} --std 0", "pixel scale"),
        (f"{TRAIN} --class-order names", "needs class names"),
        (f"{TRAIN} --out a.png/training", "a.png is not a folder"),
        ("convert net.pth --schedule cosin", "Did you mean 'cosine'"),
        ("convert net.pth --out a.png/model", "a.png is not a folder"),
        ("parity --score net.pth --reference nowhere.npz", "the file nowhere.npz, which does not exist"),
        ("parity --score net.pth --reference difusers", "is not a built-in reference (diffusers or twin)"),
        ("bench --score net.pth --reference nowhere.py:make", "The file nowhere.py does not exist"),
        ("bench --score net.pth --out a.png/bench", "a.png is not a folder"),
        ("doctor --out a.png/doctor", "a.png is not a folder"),
    ],
    ids=lambda text: text.replace(f" {MODELS}", ""),
)
def test_a_bad_flag(refused, command, message):
    assert message in refused(command)


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("evaluate --purifier none --attack pgd --iterations 2", "iterations 3"),
        ("certify --purifier none --samples 20", "samples 30"),
        ("horizon --horizons 2 --stride 1", "stride 2"),
    ],
)
def test_a_setting_that_differs_from_the_folders(refused, cli, toy, monkeypatch, command, change):
    monkeypatch.setattr(Run, "execute", lambda run, begin: run.folder.describe(run.description.as_json()))
    monkeypatch.setattr("jaxpure.cli.studies._written_report", lambda folder: None)
    command += f" --images 2 --out run {shlex.join(support.flags(toy))}"
    assert cli(*shlex.split(command)).status == 0
    monkeypatch.setattr(Opening, "open_own_parts", lambda *_: pytest.fail("The models were opened."))
    name, value = change.split()
    assert f"{name} was {shlex.split(command)[-11]} and is now {value}" in refused(f"{command} --{change}")


def test_a_setting_that_differs_from_a_trainings(refused, tmp_path):
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / "training.json").write_text(json.dumps({"format": 1, "data": "", "steps": 5}))
    assert "steps was 5 and is now 6" in refused(f"{TRAIN} --steps 6 --out begun")


def test_the_trial_selection_reads_no_picture(refused, monkeypatch):
    monkeypatch.setattr(Cropped, "__getitem__", lambda *_: pytest.fail("A picture was read."))
    assert "holds only 2 attacked images, but 4 are selected" in refused(
        f"{EVALUATE} --crop 16 --attacked unlabelled.npy"
    )
