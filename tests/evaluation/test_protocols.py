import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxpure
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from tests import support
from tests.report.test_remarks import remarks
from tests.support import flags

pytestmark = pytest.mark.usefixtures("without_checks")


def planned(tmp_path, **settings):
    run = open_evaluation(parse_evaluation({}, settings), tmp_path / "run")
    return run.job.plans[0], run.job.data


@pytest.fixture(scope="module")
def many(toy, tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "many.npz"
    np.savez(path, images=np.zeros((600, 2, 2, 3), np.uint8), labels=np.arange(600) % 3)
    return toy | {"data": str(path)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("autoattack-rand", "adjoint", 8 / 255, 100, 20, 512, 100)),
        ({"norm": "L2"}, ("autoattack-rand", "adjoint", 0.5, 100, 20, 512, 75)),
        ({"attack": "BPDA-EOT"}, ("bpda-eot", "bpda", 8 / 255, 50, 15, 200, 100)),
        ({"horizons": 20, "images": 3, "gradient": "exact"}, ("autoattack-rand", "exact", 8 / 255, 100, 20, 3, 20)),
    ],
)
def test_diffpures_settings(settings, expected, many, tmp_path):
    plan, data = planned(tmp_path, **many, protocol="DiffPure", **settings)
    assert (*plan.combination[1:4], plan.iterations, plan.eot, len(data), plan.defence.purify.horizon) == expected
    assert (plan.defence.purify.clips, plan.options.last_draw) == (False, True)
    assert (plan.draws, plan.options.scoring) == ((150, "ensemble") if "attack" in settings else (10, "mean"))
    assert list(data.ids) == list(np.random.RandomState(0).choice(600, len(data), replace=False))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_lee_and_kims_settings(norm, many, tmp_path):
    plan, data = planned(tmp_path, **many, protocol="lee-kim", norm=norm)
    search = plan.stages[0].search
    assert (search.step_size, search.iterations, plan.eot, len(data), search.by_sign) == (
        0.007,
        200,
        20,
        512,
        norm == "l2",
    )
    assert plan.view.purify.sampler.stride == 5


def test_without_a_protocol_nothing_changes(many, tmp_path):
    plan, data = planned(tmp_path, **many, purifier="diffpure", norm="l2")
    assert (plan.defence.purify.horizon, plan.defence.purify.clips, list(data.ids)) == (100, True, list(range(512)))


def test_on_imagenet_the_subset_indexes_the_files_by_class_and_then_by_name(toy, tmp_path):
    files = [f"n0{label}/val_{number}.png" for label in range(3) for number in (10, 11, 2, 3)]
    for shade, file in enumerate(files):
        (tmp_path / "val" / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (shade,) * 3).save(tmp_path / "val" / file)
    settings = toy | {"data": str(tmp_path / "val"), "crop": 224, "images": 5}
    plan, data = planned(tmp_path, **settings, protocol="diffpure")
    assert list(data.images[:, 0, 0, 0]) == list(np.random.RandomState(0).choice(12, 5, replace=False))
    assert (plan.defence.purify.horizon, plan.defence.purify.size, plan.ball.budget) == (150, 256, 4 / 255)
    assert planned(tmp_path, **settings, protocol="lee-kim")[0].iterations == 20
    assert list(planned(tmp_path, **settings, subset_seed=0)[1].images[:, 0, 0, 0]) != list(data.images[:, 0, 0, 0])


def test_the_ensemble_takes_the_mean_logits_and_not_the_vote():
    def rarely_sure(keys, x):
        is_sure = jax.vmap(lambda key: jax.random.bernoulli(key, 0.2))(keys)[:, None, None, None]
        return jnp.where(is_sure, np.float32([1, 0, 0]), np.float32([0, 0.01, 0])) + 0 * x

    options = {"gradient": "classifier", "iterations": 1, "draws": 100}
    table = jaxpure.evaluate(
        rarely_sure, support.logits, support.images(2), [0, 0], scoring="ensemble", **options
    ).table
    assert table.set_index("scoring").robust[["majority", "ensemble"]].tolist() == [0, 1]


@pytest.mark.slow
def test_departures_are_marked_and_stay_with_the_table(cli, toy, tmp_path):
    settings = toy | {"protocol": "diffpure", "attack": "bpda-eot", "images": 2, "iterations": 1, "horizons": 3}
    result = cli("evaluate", *flags(settings), "--out", tmp_path)
    assert result.status == 0, result.err
    marks = {name: mark for name, mark in remarks(result.out).items() if mark.startswith("*")}
    assert marks.keys() == {"images", "iterations", "horizons", "score", "data"}
    assert (marks["images"], marks["horizons"]) == ("* protocol: 200", "* default: 100 for diffpure")
    latex = (tmp_path / "latex/evaluate_paper.tex").read_text()
    assert "departing from it in images (it has 200); iterations (it has 50)" in latex
    assert "the mean logits of 150 draws" in latex
    assert "ensemble" in set(pd.read_csv(tmp_path / "evaluate.csv").scoring)
    assert (
        "protocol is diffpure there"
        in cli("evaluate", *flags(settings | {"protocol": "lee-kim"}), "--out", tmp_path).err
    )


def test_the_function_takes_a_protocol_and_keywords_override_it():
    purify, x = jaxpure.diffusion_purifier(support.score, 10), support.images(2)
    result = jaxpure.evaluate(purify, support.logits, x, x.mean((1, 2)).argmax(1), protocol="lee-kim", iterations=1)
    row = result.table.iloc[0]
    assert (row.attack, row.gradient, row.eot, row.iterations, row.images) == ("pgd", "surrogate", 20, 1, 2)
