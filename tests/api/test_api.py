import json

import numpy as np
import pandas as pd
import pytest
import torch

import jaxpure
from jaxpure.runs.folder import RunFolder
from tests import support
from tests.support import flags

INJECTION = {"horizons": 5, "epsilons": 0.01, "positions": [0.2, 0.8]}


def test_load_data_gives_floats_whatever_was_saved(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 3, 4, 4), np.uint8)
    np.savez(tmp_path / "data.npz", x_test=pixels, y_test=[4, 3, 2, 1, 0], x_train=pixels[:2])
    images, labels = jaxpure.load_data(tmp_path / "data.npz", 2, offset=1)
    assert (images.dtype, list(labels)) == (np.float32, [3, 2])
    np.testing.assert_allclose(images, support.nhwc(pixels[1:3]) / 255)
    images, labels = jaxpure.load_data(tmp_path / "data.npz", split="train")
    assert (len(images), labels) == (2, None)
    for count, message in ((6, "has 5 images"), (-1, "1 or more")):
        with pytest.raises(jaxpure.InputError, match=message):
            jaxpure.load_data(tmp_path / "data.npz", count)


def test_objects_give_what_the_command_gives_for_their_paths(cli, toy, tmp_path):
    settings = {"horizons": 5, "images": 4, "coupling": "shared"}
    assert cli("horizon", *flags(toy | settings), "--out", tmp_path / "command").status == 0
    objects = {"score": support.score, "classifier": support.logits, "data": jaxpure.load_data(toy["data"])}
    result = jaxpure.run("horizon", out=tmp_path / "python", **objects, **settings)
    written = pd.read_csv(tmp_path / "command/horizon.csv")
    pd.testing.assert_frame_equal(
        result.table("horizon").drop(columns="warning"), written.drop(columns="warning"), check_dtype=False
    )
    pd.testing.assert_frame_equal(result.records("horizon"), jaxpure.load_run(tmp_path / "command").records("horizon"))
    assert result.findings[0] in (tmp_path / "python/report.html").read_text()


def test_a_call_resumes_and_refuses_other_objects(tmp_path):
    def run(score=support.score, data=support.images(4), **more):  # noqa: B008
        return jaxpure.run({"injection": INJECTION, "control_images": 0}, tmp_path, score=score, data=data, **more)

    run(images=2)
    chunks, left = set(tmp_path.glob("records/*")), run(dry_run=True).evaluations
    before = json.loads((tmp_path / "run.json").read_text())["evaluations"]
    assert set(run().records("injection").image) == {0, 1, 2, 3}
    assert chunks < set(tmp_path.glob("records/*"))
    assert json.loads((tmp_path / "run.json").read_text())["evaluations"] == before + left
    for change, message in (
        ({"score": support.curved_score}, "different outputs"),
        ({"data": support.images(4, 1)}, "data sha256"),
    ):
        with pytest.raises(jaxpure.InputError, match=message):
            run(**change)


@pytest.mark.slow
def test_a_module_and_named_purifiers(toy, tmp_path):
    class Brightest(torch.nn.Module):
        def forward(self, x):
            return 20 * x.mean((2, 3))

    purifiers = {"mine": lambda keys, x: x[..., ::-1], "plain": lambda keys, x: x}
    (tmp_path / "study.toml").write_text("[evaluate]\nimages = 3\niterations = 4\n")
    result = jaxpure.run(
        tmp_path / "study.toml", tmp_path / "run", classifier=Brightest(), data=toy["data"], purifier=purifiers
    )
    assert result.table("evaluate_paper").groupby("purifier").clean.mean().to_dict() == pytest.approx(
        {"mine": 1 / 3, "plain": 1}
    )


def test_load_run_writes_nothing_and_names_what_it_has():
    folder = support.ROOT / "tests/formats/run-1"
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    result = jaxpure.load_run(folder)
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert set(result.record_names) == set(RunFolder(folder).records())
    changed = result.table("injection")
    changed["ratio"] = 0
    np.testing.assert_allclose(result.table("injection").ratio, pd.read_csv(folder / "injection.csv").ratio, rtol=1e-5)
    with pytest.raises(jaxpure.InputError, match="Did you mean 'injection'"):
        result.table("injektion")


@pytest.mark.parametrize(
    ("study", "keywords", "message"),
    [
        ("injektion", {}, "neither a study file nor"),
        ("injection", {"horizon": 5}, "Did you mean 'horizons'"),
        ("injection", {"eot": 5}, "applies only to evaluations"),
        ("injection", {"deterministic": True}, "XLA_FLAGS"),
        ("evaluate", {"purifier": {"gdmp": support.noisy}}, "'gdmp' is the name of a built-in purifier"),
        ("evaluate", {"purifier": [lambda keys, x: x, lambda keys, x: x]}, "two objects that are both named"),
        ("certify", {"data": (support.images(2) * 255, [0, 1])}, r"must lie in \[0, 1\]"),
    ],
)
def test_bad_calls(study, keywords, message, toy, tmp_path):
    with pytest.raises(jaxpure.InputError, match=message):
        jaxpure.run(study, tmp_path / "run", **toy | keywords)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("purifier", "label"),
    [(None, "none"), ([None], "none"), ({"bare": None}, "bare")],
    ids=["alone", "list", "mapping"],
)
def test_none_is_the_bare_classifier(purifier, label, without_checks, toy, tmp_path):
    """The toy score is not given, so the diffusion purifier would be refused for the size of these images."""
    x, y = jaxpure.load_data(toy["data"], 3)
    options = {"attack": "pgd", "iterations": 2, "budget": 0.012}
    result = jaxpure.run("evaluate", tmp_path, classifier=support.logits, data=(x, y), purifier=purifier, **options)
    direct = jaxpure.evaluate({label: None}, support.logits, x, y, **options)
    pd.testing.assert_frame_equal(result.table("evaluate"), direct.table)


def test_none_certifies_the_bare_classifier(toy, tmp_path):
    options = {"images": 1, "samples": 20, "selection_samples": 2, "sigmas": 0.01}
    assert jaxpure.run("certify", tmp_path, **toy, purifier=None, **options).settings["purifier"] == "none"
