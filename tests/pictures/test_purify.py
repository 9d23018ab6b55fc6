import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.registry import CLASSES
from jaxpure.data.loading import load_data
from jaxpure.data.pictures import to_bytes
from jaxpure.inputs.class_names import CIFAR10, class_names
from tests import support

OWN = ("--score", "tests.support:score", "--horizon", 20)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for name, image in zip(["a.png", "a.JPG", "sub/é $x$.jpeg", "=b.png"], support.images(4), strict=True):
        Image.fromarray(to_bytes(image * [0.3, 1, 0.3])).save(tmp_path / "in" / name)
    return tmp_path / "in"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_folder_with_predictions(cli, folder, tmp_path):
    before = contents(folder)
    result = cli("purify", folder, "--out", "out", *OWN, "--classifier", "tests.support:logits")
    assert result.status == 0, result.err
    written = contents(tmp_path / "out")
    assert set(written) == {
        "a.png.png",
        "a.JPG.png",
        "sub/é $x$.png",
        "=b.png",
        "before-and-after.png",
        "predictions.csv",
    }
    assert contents(folder) == before
    assert pd.read_csv("out/predictions.csv")[["before", "after"]].to_numpy().tolist() == [[1, 1]] * 4
    change = np.asarray(Image.open("out/=b.png"), float) - np.asarray(Image.open(folder / "=b.png"))
    assert 2 < np.abs(change).mean() < 30

    (folder / "=b.png").rename("=b.png")
    assert cli("purify", "=b.png", "--out", "alone", *OWN, "--classifier", "tests.support:logits").status == 0
    assert contents(tmp_path / "alone")["=b.png"] == written["=b.png"]
    assert list(pd.read_csv("alone/predictions.csv").file) == ["'=b.png"]


@pytest.mark.slow
def test_another_size_needs_resize(cli, folder):
    arguments = ("purify", folder / "a.png", "--out", "out", "--score", support.tiny_score_file(), "--horizon", 1)
    refused = cli(*arguments)
    assert refused.status == 2
    assert "is 8x8, but the model expects 32x32. Add --resize" in refused.err
    assert cli(*arguments, "--resize").status == 0
    assert Image.open("out/a.png").size == (32, 32)


def test_inputs_are_never_overwritten(cli, folder, tmp_path):
    assert cli("purify", folder, "--out", "out", *OWN).status == 0
    before = contents(tmp_path)
    for source, out in ((folder, folder), (folder / "a.JPG", folder), ("out/=b.png", "out"), (folder, folder / "sub")):
        assert cli("purify", source, "--out", out, *OWN).status == 2
    assert contents(tmp_path) == before


def test_one_broken_file_stops_everything_early(cli, folder, tmp_path):
    (folder / "z.png").write_bytes((folder / "a.png").read_bytes()[:60])
    result = cli("purify", folder, "--out", "out", *OWN)
    assert result.status == 2
    assert "z.png cannot be read" in result.err
    assert "truncated" in result.err
    assert not (tmp_path / "out").exists()


def test_the_size_is_said_and_the_classes_are_named(cli, tmp_path):
    demo = load_data("demo-images")
    Image.fromarray(demo.images[0]).resize((96, 96), Image.Resampling.NEAREST).save(
        tmp_path / "photo.webp", lossless=True
    )
    command = ("purify", tmp_path / "photo.webp", "--score", support.tiny_score_file(), "--horizon", 1, "--resize")
    result = cli(*command, "--classifier", "demo-classifier", "--weights", "w", "--out", tmp_path / "out")
    assert result.err.index("1 image will be written at 32x32 pixels") < result.err.index(
        "no effect in this command: --weights"
    )
    row = pd.read_csv(tmp_path / "out" / "predictions.csv").iloc[0]
    assert (row.before, row.before_name) == (demo.labels[0], CIFAR10[demo.labels[0]])


def test_imagenets_classes_have_their_names():
    names = class_names(Model(None, origin={"classes": CLASSES["imagenet-resnet50"]}))
    assert (len(names), names[0], names[65], names[999]) == (1000, "tench", "sea snake", "toilet tissue")
