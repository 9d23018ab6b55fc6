import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.errors import InputError, RunError
from jaxpure.inputs import models
from jaxpure.storage import files
from jaxpure.study import computations
from jaxpure.study.attacked import AttackedImages
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from tests import support
from tests.support import tiny_score_file

SMALL = {"horizons": 10, "images": 4, "control_images": 2, "trajectory": {}, "injection": {"epsilons": 0.01}}


@pytest.fixture
def run(toy, tmp_path):
    def execute(folder="run", content=SMALL, progress=lambda evaluations: None, **flags):
        started = open_study(parse_study(toy | content, flags), tmp_path / folder)
        started.execute(lambda total: progress)
        return started.folder

    return execute


def assert_same_records(first, second):
    first, second = first.records(), second.records()
    assert first.keys() == second.keys()
    for name in first.keys() - {"trajectory_states"}:
        keys = [key for key in ("image", "coupling", "q", "t") if key in first[name]]
        tables = [records[name].sort_values(keys, ignore_index=True) for records in (first, second)]
        pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-6)


def test_results_do_not_depend_on_the_batch(run, monkeypatch):
    shapes, run_tree = [], computations.run_tree

    def watched(score, sampler, packing, keys, *rest):
        shapes.append((packing.lanes, len(keys)))
        return run_tree(score, sampler, packing, keys, *rest)

    monkeypatch.setattr(computations, "run_tree", watched)
    one = run("one", batch=1)
    assert set(shapes) == {(1, 1)}
    many = run("many", batch=64)
    assert any(lanes > 1 and images > 1 for lanes, images in shapes)
    assert_same_records(one, many)


@pytest.mark.optimised
def test_shared_controls_are_exactly_zero_on_a_real_network(run):
    """This network's last convolution rounds the final image of a batch differently from the others."""
    content = SMALL | {"horizons": 5, "images": 2, "injection": {"epsilons": 0.01, "positions": [0.2, 0.4, 0.6]}}
    models = {"score": str(tiny_score_file()), "classifier": "demo-classifier", "data": "demo-images"}
    records = run(content=content, coupling="shared", batch=8, **models).records()
    assert list(records["injection_control"].gap) == [0] * 6
    assert list(records["trajectory_control"].distance) == [0] * 12
    assert records["injection"].gap.min() > 0.001


def test_a_stopped_run_resumes_and_redoes_one_chunk_at_most(run, tmp_path):
    spent = []

    def stop_midway(evaluations):
        spent.append(evaluations)
        if len(list((tmp_path / "run").glob("records/*"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(batch=1, progress=stop_midway)
    (tmp_path / "run/records/.partial-left").mkdir()
    resumed, whole = run(batch=1, progress=spent.append), run("whole", batch=1)
    assert_same_records(resumed, whole)
    assert resumed.description()["evaluations"] == whole.description()["evaluations"] == sum(spent) - spent[0]
    assert not list(tmp_path.rglob(".partial-*"))


def test_more_images_extend_and_each_is_attacked_once(run, monkeypatch):
    attacked, make = [], AttackedImages._make
    monkeypatch.setattr(AttackedImages, "_make", lambda self, rows: attacked.extend(rows) or make(self, rows))
    content = {"horizons": 10, "control_images": 0, "trajectory": {}, "sensitivity": {"worst_at": "none"}}
    run(content=content, images=2)
    extended = run(content=content, images=4)
    assert attacked == [0, 1, 2, 3]
    assert_same_records(extended, run("whole", content, images=4))
    run(content=content, images=3, progress=pytest.fail)


def test_other_settings_are_refused_by_name(run, toy_data, tmp_path):
    before = run().description()
    stored = dict(np.load(toy_data))
    np.savez(tmp_path / "other.npz", images=stored["images"][::-1], labels=stored["labels"])
    for flags, message in (
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"budget": "4/255"}, "attack.budget was"),
        ({"data": str(tmp_path / "other.npz")}, "data sha256 was"),
        ({"content": SMALL | {"horizon": {}}}, "horizon.horizons was"),
    ):
        with pytest.raises(InputError, match=message):
            run(**flags)
    assert json.loads((tmp_path / "run/run.json").read_text()) == before


def test_the_stored_precision_holds_on_another_device(run, toy, tmp_path, monkeypatch):
    run()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert set(open_study(parse_study(toy | SMALL, {}), tmp_path / "run").job.precisions.values()) == {"float32"}
    fresh = open_study(parse_study(toy | SMALL, {}), tmp_path / "fresh").remaining()
    by_name = {name: chunk.computation.precision for chunk in fresh for name in chunk.measurements}
    assert (by_name["injection/shared/main"], by_name["injection/independent/main"]) == ("float32", "bfloat16")


def test_folders_that_are_busy_or_foreign_are_left_alone(run, tmp_path):
    with files.exclusive(tmp_path / "run"), pytest.raises(InputError, match="Another process"):
        run()
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        run()


def test_a_damaged_chunk_is_named(run):
    folder = run()
    victim = next(folder.path.glob("records/*/injection.parquet"))
    victim.write_bytes(victim.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{victim.parent.name}.*is damaged"):
        folder.records()


def test_a_non_finite_state_is_reported_and_not_stored(run, tmp_path):
    with pytest.raises(RunError, match="The state of image 5 is not finite after the step from t = 7"):
        run(score="tests.support:exploding", offset=5)
    assert not (tmp_path / "run/records").exists()


def test_running_out_of_memory_lowers_the_batch(run, monkeypatch):
    run_tree = computations.run_tree

    def small_device(score, sampler, packing, keys, *rest):
        if packing.lanes * len(keys) > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run_tree(score, sampler, packing, keys, *rest)

    expected = run("roomy", batch=4)
    monkeypatch.setattr(computations, "run_tree", small_device)
    assert_same_records(run(batch=16), expected)


def test_labels_must_fit_the_classifier(run, tmp_path):
    np.savez(tmp_path / "ten.npz", images=np.zeros((10, 8, 8, 3)), labels=np.arange(10))
    with pytest.raises(InputError, match="labels up to 9, but .* has 3 classes"):
        run(data=str(tmp_path / "ten.npz"))
    with pytest.raises(InputError, match="8x8 images, but demo-classifier expects 32x32"):
        run(classifier="demo-classifier")


@pytest.mark.slow
@pytest.mark.parametrize(("coupling", "precisions"), [("independent", ["bfloat16"]), (None, ["bfloat16", "float32"])])
def test_the_network_is_built_once_for_each_precision(coupling, precisions, tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(models, "tuned", lambda network, precision, kernels: built.append(precision) or network)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    content = {"score": str(tiny_score_file()), "data": "demo-images", "images": 1, "injection": {}}
    open_study(parse_study(content, {"coupling": coupling} if coupling else {}), tmp_path / "run")
    assert sorted(built) == precisions


def test_a_random_subset_is_attacked_under_its_images_own_keys(run, toy_data):
    folder, stored = run(subset_seed=3, offset=1, iterations=0), np.load(toy_data)
    ids = np.random.RandomState(3).choice(48, 5, replace=False)[1:]
    assert set(folder.records()["trajectory"].image) == set(ids)
    keys = jaxpure.image_keys(0, ids)
    expected = jaxpure.pgd(support.logits, stored["images"][ids], stored["labels"][ids], keys, iterations=0)
    attacked = np.concatenate([np.load(path) for path in sorted(folder.path.glob("attacked/*.npy"))])
    np.testing.assert_allclose(attacked, expected, atol=1e-7)


def test_the_classifier_takes_the_studys_normalisation(toy, tmp_path):
    content = toy | SMALL | {"classifier": "demo-classifier", "data": "demo-images", "mean": "0.3,0.2,0.1", "std": 0.5}
    logits = open_study(parse_study(content, {}), tmp_path / "run").job.logits
    assert (logits.mean, logits.std) == ((0.3, 0.2, 0.1), (0.5, 0.5, 0.5))
