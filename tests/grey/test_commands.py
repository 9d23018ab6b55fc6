"""Grey images in each command, from the data to the report."""

import json

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from PIL import Image

from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.store import save_model
from jaxpure.data.pictures import to_bytes
from jaxpure.models.restorer import Restorer, RestorerConfig
from tests import support
from tests.grey.stand_ins import IN_THREE, LABELS, X
from tests.support import flags

OWN = "tests.grey.stand_ins"
GREY = {"score": f"{OWN}:score", "classifier": f"{OWN}:logits"}
BRIEF = {"images": 3, "horizons": 10, "iterations": 2}
TRAJECTORY = BRIEF | {"coupling": "shared", "control-images": 0}


def saved(path, images, labels=LABELS):
    np.savez(path, images=images, labels=labels)
    return path


def succeeds(cli, *arguments):
    result = cli(*arguments)
    assert result.status == 0, result.err
    return result


@pytest.mark.slow
def test_a_study_on_one_channel_has_the_closed_form(cli, tmp_path):
    options = GREY | TRAJECTORY | {"data": saved(tmp_path / "grey.npz", IN_THREE), "out": tmp_path / "run"}
    succeeds(cli, "trajectory", *flags(options))
    assert json.loads((tmp_path / "run/run.json").read_text())["inputs"]["data"]["channels"] == 1
    (attacked,) = (np.load(path) for path in tmp_path.glob("run/attacked/*.npy"))
    start = 2 * np.linalg.norm((attacked - X).reshape(3, -1), axis=1).mean() * np.exp(-0.05 * 0.01 - 4.975 * 0.01**2)
    final = pd.read_csv(tmp_path / "run/trajectory.csv").query("t == 0")["mean"]
    assert start > 0.1
    np.testing.assert_allclose(final, start * support.chain_gain(10), rtol=1e-3)


@pytest.mark.slow
def test_colour_models_give_the_numbers_of_the_repeated_images(cli, toy, tmp_path):
    tables = []
    for name, images in {"three": IN_THREE, "one": X}.items():
        options = toy | TRAJECTORY | {"data": saved(tmp_path / f"{name}.npz", images), "out": tmp_path / name}
        result = succeeds(cli, "trajectory", *flags(options))
        tables.append(pd.read_csv(tmp_path / name / "trajectory.csv"))
    three, one = (table.pop("warning") for table in tables)
    pd.testing.assert_frame_equal(*tables)
    assert three.isna().all() and one.str.contains("channel repeated three times").all()
    assert "channel repeated three times" in " ".join(result.err.split())


@pytest.mark.slow
def test_a_colour_score_with_a_one_channel_classifier_is_evaluated_but_not_studied(cli, tmp_path):
    options = GREY | {"score": f"{OWN}:colour_score", "data": saved(tmp_path / "grey.npz", X)}
    refused = cli("trajectory", *flags(options | TRAJECTORY), "--out", tmp_path / "study")
    assert (refused.status, "needs colour images" in refused.err) == (2, True)
    result = succeeds(cli, "evaluate", *flags(options | BRIEF), "--eot", 1, "--draws", 1, "--out", tmp_path / "run")
    assert f"repeated to make three for {OWN}:colour_score" in " ".join(result.err.split())


@pytest.mark.parametrize(("models", "mode"), [(GREY, "L"), ({"score": f"{OWN}:colour_score"}, "RGB")])
def test_purify_writes_the_channels_of_its_models(models, mode, cli, tmp_path):
    Image.fromarray(to_bytes(X[0, ..., 0])).save(tmp_path / "scan.png")
    succeeds(cli, "purify", tmp_path / "scan.png", *flags(models), "--horizon", 10, "--out", tmp_path / "out")
    with Image.open(tmp_path / "out/scan.png") as written:
        assert written.mode == mode
        assert 1 < np.abs(np.asarray(written.convert("L")) - 255 * X[0, ..., 0]).mean() < 20


def test_colour_images_are_never_made_grey(cli, toy, tmp_path):
    refused = cli("train", "classifier", "--data", toy["data"], "--grey", "--out", tmp_path / "model")
    assert (refused.status, "has colour images" in refused.err) == (2, True)
    assert cli("evaluate", *flags(toy | GREY), "--out", tmp_path / "run").status == 2


@pytest.mark.parametrize(("channels", "score"), [(1, "colour_score"), (3, "score")])
def test_a_guide_and_a_score_of_different_channels_are_refused(channels, score, cli, tmp_path):
    config = RestorerConfig("oap-guided", width=4, blocks=1, hidden=4, image_size=8, channels=channels)
    save_model(Model(Restorer(config, nnx.Rngs(0))), tmp_path / "guide")
    options = GREY | BRIEF | {"score": f"{OWN}:{score}", "data": saved(tmp_path / "grey.npz", X)}
    options |= {"purifier": "oap-guided", "weights": tmp_path / "guide", "out": tmp_path / "run"}
    refused = cli("evaluate", *flags(options))
    assert refused.status == 2
    assert "one is for grey images and the other is for colour" in " ".join(refused.err.split())


def bars(count):
    """28x28, like MNIST. The class is the side that the bar is on, which a mirrored image would confuse."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    images = np.zeros((count, 28, 28), np.uint8)
    for image, label, (top, left) in zip(images, labels, random.integers(2, 8, (count, 2)), strict=True):
        image[top : top + 18, 14 * label + left : 14 * label + left + 4] = 255
    return images, labels


@pytest.mark.slow
@pytest.mark.draws
def test_from_training_to_reports(cli, toy, tmp_path):
    data = {"data": saved(tmp_path / "bars.npz", *bars(64))}
    trainings = {
        "classifier": {"epochs": 8, "test-data": data["data"]},
        "score": {"width": 8, "blocks": 1, "steps": 20},
        "oap": {
            "width": 4,
            "blocks": 1,
            "hidden": 4,
            "steps": 2,
            "iterations": 1,
            "classifier": tmp_path / "classifier",
        },
        "adp": {"width": 4, "blocks": 1, "hidden": 4, "steps": 2},
        "ebm": {"width": 4, "steps": 2, "langevin-steps": 2},
    }
    for kind, options in trainings.items():
        succeeds(cli, "train", kind, *flags(data | options), "--batch", 8, "--out", tmp_path / kind)
        assert open_model(tmp_path / kind).network.config.channels == 1

    models = data | {"score": tmp_path / "score", "classifier": tmp_path / "classifier"}
    purifiers = ["none", "diffusion", "jpeg", f"adp:steps=2:weights={tmp_path / 'adp'}"]
    purifiers += [
        f"ebm:steps=2:weights={tmp_path / 'ebm'}",
        f"dual-path:paths=network:side=4:weights={tmp_path / 'oap'}",
    ]
    options = {"purifier": ",".join(purifiers), "images": 8, "horizons": 4, "iterations": 1, "eot": 1, "draws": 1}
    options |= {"attack": "pgd"}
    succeeds(cli, "evaluate", *flags(models | options), "--out", tmp_path / "evaluation")
    table = pd.read_csv(tmp_path / "evaluation/evaluate.csv")
    assert table.purifier.nunique() == len(purifiers)
    assert (table.query("purifier == 'none'").clean == 1).all()

    succeeds(cli, "run", support.ROOT / "tests/formats/run-1.toml", *flags(models), "--out", tmp_path / "study")
    assert "<img" in (tmp_path / "study/report.html").read_text()

    refused = cli("evaluate", *flags(models | {"data": toy["data"], "images": 2}), "--out", tmp_path / "colour")
    assert (refused.status, "accepts only images with one channel" in " ".join(refused.err.split())) == (2, True)
