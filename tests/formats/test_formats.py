"""Folders as each format version wrote them. They are never regenerated: a new format adds a new one."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.checkpoints.loading import open_model
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.inputs.user_functions import UserFunction
from jaxpure.intervals import wilson
from jaxpure.models.tuning import kernels_in
from jaxpure.report.build import build_report
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.study_files import read_study
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from jaxpure.study.summaries import summarize
from jaxpure.training.classifier import train_classifier
from jaxpure.training.settings import ClassifierTraining
from tests import support
from tests.formats import own_attack
from tests.support import Steps, error, tiny_score_file

HERE = Path(__file__).parent


def stored_table(path):
    """A stored table without the intervals that its release took from the bootstrap."""
    table = pd.read_csv(path)
    if path.stem.startswith(("trajectory", "injection", "sensitivity")):
        return table.drop(columns=table.filter(regex="_(low|high)$").columns)
    return table


def assert_same_values(table, expected, **options):
    """Compare every stored value, except the bootstrap's limits: those under `mean` scoring that are not Wilson's."""
    table, expected = table[expected.columns].copy(), expected.copy()
    for side in ("clean", "robust") if "scoring" in expected else ():
        limits = [f"{side}_low", f"{side}_high"]
        wilsons = [wilson(np.arange(row.images) < row[side] * row.images)[1:] for _, row in expected.iterrows()]
        bootstrapped = (expected.scoring == "mean") & ~np.isclose(expected[limits], wilsons).all(1)
        table.loc[bootstrapped, limits] = expected.loc[bootstrapped, limits] = np.nan
    pd.testing.assert_frame_equal(table, expected, **options)


def test_model_format_1():
    assert open_model(HERE / "model-1").identity() == open_model(tiny_score_file()).identity()


def test_run_format_1_gives_its_tables():
    tables = summarize(RunFolder(HERE / "run-1").records())
    stored = sorted((HERE / "run-1").glob("*.csv"))
    assert len(stored) == 6
    for path in stored:
        expected = stored_table(path)
        pd.testing.assert_frame_equal(tables[path.stem][expected.columns], expected, check_dtype=False, rtol=1e-5)


def test_run_format_1_extends_with_the_same_noise(tmp_path):
    """One chunk is dropped, so that the records of its images are made again by today's code."""
    folder = RunFolder(shutil.copytree(HERE / "run-1", tmp_path / "run"))
    before = folder.records()["trajectory"]
    shutil.rmtree(next(folder.path.glob("records/*/trajectory.parquet")).parent)
    study = parse_study(read_study(str(HERE / "run-1.toml")), {"data": str(HERE / "images.npz")})
    study.trajectory.images = 3
    open_study(study, folder.path).execute(lambda total: lambda done: None)
    after = folder.records()["trajectory"]
    assert set(after.image) == {0, 1, 2}
    both = before.merge(after, on=["image", "coupling", "t"], validate="one_to_one")
    assert len(both) == len(before)
    np.testing.assert_allclose(both.distance_x, both.distance_y, rtol=1e-4)


@pytest.mark.slow
def test_run_format_1_reports_without_margins_and_gains_them_for_added_images(tmp_path):
    folder = shutil.copytree(HERE / "run-1", tmp_path / "run")
    assert [name for name in jaxpure.load_run(folder).table_names if "margins" in name] == []
    assert "This run did not record margins" in build_report(folder).page.read_text()
    study = parse_study(read_study(str(HERE / "run-1.toml")), {"data": str(HERE / "images.npz")})
    study.horizon.images = study.damping.images = 5
    open_study(study, folder).execute(lambda total: lambda done: None)
    run = StoredRun.read(folder)
    records, content = run.records, content_of([run])
    for name in ("horizon", "damping"):
        margins, added = content.tables[f"{name}_margins"], records[name].query("image >= 2")
        assert (set(content.tables[name].images), set(margins.images)) == ({5}, {3})
        assert margins.notna().all(axis=None)
        assert margins.clean_margin.mean() == pytest.approx(added.clean_margin.to_numpy(float).mean())
    assert set(content.tables["damping_margins_paired"].images) == {3}
    assert "3 of 5 image pairs; the rest have no recorded margin" in content.details["damping_margins"][0]
    assert any("this run has only 5 pairs" in finding for finding in content.findings)


@pytest.mark.parametrize("name", ["restorer", "energy", "bottleneck", "swinv2"])
def test_model_format_1_gives_its_outputs(name):
    network = open_model(HERE / "models-1" / name).network
    x = np.random.default_rng(0).random((1, *[network.config.image_size] * 2, 3), np.float32)
    assert error(jax.jit(lambda f, x: f(x))(network, x), np.load(HERE / "models-1.npz")[name]) < 1e-4


@pytest.mark.parametrize("name", ["edm", "iddpm", "convnet"])
def test_model_format_2_gives_its_outputs(name):
    """All have one channel, and the iddpm predicts v under a schedule that is not its family's."""
    load, more = (jaxpure.load_classifier, ()) if name == "convnet" else (jaxpure.load_score, (0.1,))
    x = np.random.default_rng(0).random((1, 8, 8, 1), np.float32)
    output = jax.jit(lambda f, x: f(x, *more))(load(HERE / "models-2" / name), x)
    assert error(output, np.load(HERE / "models-2.npz")[name]) < 1e-4


def test_run_format_1_resumes_inside_an_attack(tmp_path):
    """One row of the table is finished, and the other's attack stopped after two of its five gradients."""
    folder, calls = RunFolder(shutil.copytree(HERE / "evaluation-1", tmp_path / "run")), []
    data = {"data": str(HERE / "evaluation-1.npz")}
    settings = parse_evaluation(read_study(str(HERE / "evaluation-1.toml")), data)
    open_evaluation(settings, folder.path).execute(lambda total: calls.append)
    # Three gradients of two draws on four images, then the scoring. Each is of five steps and the classifier.
    assert calls[:4] == [4 * 2 * (3 * 5 + 1)] * 3 + [4 * 3 * (5 + 1)]
    expected = pd.read_csv(HERE / "evaluation-1.csv").drop(columns=["iterations", "eot"])
    assert_same_values(summarize_evaluation(folder.records())["evaluate"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [False, True], ids=["described", "adopted"])
def test_run_format_1_takes_a_larger_budget_and_keeps_its_own_work(lost, tmp_path):
    folder = shutil.copytree(HERE / "evaluation-1", tmp_path / "run")
    chunks, study = (
        set(folder.glob("records/*")),
        {"study": HERE / "evaluation-1.toml", "data": HERE / "evaluation-1.npz"},
    )
    assert set(jaxpure.load_run(folder).table("evaluate_curve").budget) == {0.012}
    if lost:
        (folder / "run.json").unlink()
        with pytest.raises(InputError, match="a single budget"):
            jaxpure.run(**study, out=folder, budget=[0.012, 0.05], adopt=True)
        jaxpure.run(**study, out=folder, adopt=True)
    result = jaxpure.run(**study, out=folder, budget=[0.012, 0.05])
    table, expected = (
        result.table("evaluate"),
        pd.read_csv(HERE / "evaluation-1.csv").drop(columns=["iterations", "eot"]),
    )
    assert_same_values(table[table.budget == 0.012], expected)
    larger = result.records("evaluate").query("budget == 0.05")
    assert list(larger.distance) == pytest.approx([0.05] * len(larger), abs=1e-6)
    assert (len(result.records("evaluate")), len(list(folder.glob("attacked/*")))) == (2 * 2 * 4, 2 * 2)
    assert chunks < set(folder.glob("records/*"))
    assert len(jaxpure.run(**study, out=folder).records("evaluate")) == 2 * 2 * 4
    with pytest.raises(InputError, match="did not store the logits that ensemble scoring needs"):
        jaxpure.run(**study, out=folder, scoring="ensemble")


@pytest.mark.parametrize("name", ["staged-2", "evaluation-3"])
def test_an_attack_resumes_inside_a_stage(name, without_checks, tmp_path):
    """The stored table is what that format's release made without stopping."""
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    (path,) = (path for path in folder.glob("attacked/*/*.npz") if "search.tick" in np.load(path))
    seconds = float(np.load(path)["seconds"])
    result = jaxpure.run(HERE / f"{name}.toml", folder, data=HERE / "evaluation-1.npz")
    assert_same_values(result.table("evaluate"), pd.read_csv(HERE / f"{name}.csv"), check_dtype=False, rtol=1e-6)
    assert np.load(path)["seconds"] > seconds


def test_run_format_3_gives_its_checks():
    checks = jaxpure.load_run(HERE / "evaluation-3").table("evaluate_checks")
    expected = pd.read_csv(HERE / "evaluation-3-checks.csv", dtype={"passed": "boolean"})
    pd.testing.assert_frame_equal(checks[expected.columns], expected, check_dtype=False, rtol=1e-6)


@pytest.mark.parametrize("lost", [False, True], ids=["described", "adopted"])
def test_run_format_2_keeps_pgd_as_its_default_and_its_rows_are_not_taken_for_checked(lost, tmp_path):
    folder = shutil.copytree(HERE / "evaluation-2", tmp_path / "run")
    if lost:
        (folder / "run.json").unlink()
    for _ in range(2):  # The first call writes the description in today's format.
        result = jaxpure.run(HERE / "evaluation-2.toml", folder, data=HERE / "evaluation-1.npz", adopt=True)
        assert set(result.table("evaluate").attack) == {"pgd"}
    assert set(result.table("evaluate_checks").query("budget == 0.014").result) == {"not run"}


@pytest.mark.parametrize(("name", "table"), [("evaluation-2", "evaluate"), ("certificates-2", "certify_images")])
def test_run_format_2_gives_its_table_and_extends_with_the_same_noise(name, table, tmp_path):
    folder, expected = shutil.copytree(HERE / name, tmp_path / "run"), pd.read_csv(HERE / f"{name}.csv")

    def assert_as_stored(result):
        assert_same_values(result.table(table), expected, check_dtype=False, rtol=1e-6)

    assert_as_stored(jaxpure.load_run(folder))
    shutil.rmtree(min(folder.glob("records/*")))
    assert_as_stored(jaxpure.run(HERE / f"{name}.toml", folder, data=HERE / "evaluation-1.npz"))


def test_run_format_2_checks_the_hash_of_a_users_attack(without_checks, tmp_path, monkeypatch):
    """The folder was begun with objects, and has the attack both as an object and by its import path."""
    folder = shutil.copytree(HERE / "own-attack-2", tmp_path / "run")
    inputs = {"classifier": support.logits, "data": jaxpure.load_data(HERE / "evaluation-1.npz")}
    settings = {"purifier": support.noisy, "budget": 0.014, "draws": 3}
    attacks = [own_attack.one_step, "tests.formats.own_attack:one_step"]

    def run(images):
        return jaxpure.run("evaluate", folder, **inputs, **settings, attack=attacks, images=images)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="attack one_step"):
        patch.setattr(own_attack, "SHARE", 0.5)
        run(3)
    assert_same_values(
        run(3).table("evaluate"),
        pd.read_csv(HERE / "own-attack-2.csv").drop(columns=["iterations", "eot"]),
        check_dtype=False,
        rtol=1e-6,
    )
    assert set(run(4).table("evaluate").images) == {4}


def test_run_format_1_knows_a_users_function_that_holds_one_of_our_networks():
    """The hash that it stored covers the network's fast paths, which must not change it."""
    logits = jaxpure.load_classifier("demo-classifier")
    assert (
        UserFunction("mine:logits", logits).identity()["sha256"]
        == "966ae824c35b65496369a9932dfd148b92402da41814b23a404cafb5a5aa9005"
    )
    assert kernels_in(logits)[0].startswith("fused-cpu")


def test_training_format_1_resumes(tmp_path, monkeypatch):
    from jaxpure.training import classifier

    narrow = classifier.ConvNetConfig(widths=(4, 4), pooled=(0,), classes=3, image_size=8)
    monkeypatch.setattr(classifier, "ConvNetConfig", lambda **_: narrow)  # Keeps the fixture small.
    folder, steps = shutil.copytree(HERE / "training-1", tmp_path / "training"), Steps()
    data = load_data(str(HERE / "images.npz"))
    train_classifier(ClassifierTraining(data=str(HERE / "images.npz"), epochs=2, batch=2), folder, steps)
    assert steps == [4, 5, 6]
    assert jaxpure.load_classifier(folder / "model")(data.floats()).shape == (6, 3)


@pytest.mark.parametrize(
    ("name", "read"), [("model.json", open_model), ("run.json", lambda path: RunFolder(path).description())]
)
def test_a_newer_format_is_refused(name, read, tmp_path):
    (tmp_path / name).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99.*upgrade"):
        read(tmp_path)


def test_run_format_1_of_a_guided_chain_means_the_ddpm_sampler(toy, tmp_path):
    """The release's guided chains had no sampler among their options."""

    def opened(**flags):
        return open_evaluation(parse_evaluation(toy | {"purifier": "gdmp", "images": 1}, flags), tmp_path)

    stored = json.loads(json.dumps(opened().description.as_json()))
    del stored["inputs"]["purifier gdmp"]["sampler"]
    RunFolder(tmp_path).describe(stored)
    assert opened(sampler="euler").remaining()[0].plan.defence.purify.sampler.name == "ddpm"
    with pytest.raises(InputError, match="sampler was ddpm and is now posterior"):
        opened(sampler="posterior")
