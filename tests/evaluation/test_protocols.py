import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxpure
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.evaluation.defaults import protocol_remark
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from tests import support
from tests.report.test_remarks import remarks
from tests.support import flags

pytestmark = pytest.mark.usefixtures("without_checks")


def planned(tmp_path, **settings):
    run = open_evaluation(parse_evaluation({}, settings), tmp_path / "run")
    return run.job.plans[0], run.job.data


def remark(tmp_path, **settings):
    """What the report says of the protocol, were the stand-in score and data the paper's."""
    description = open_evaluation(parse_evaluation({}, settings), tmp_path / "run").description.as_json()
    description["inputs"] |= {"score": {}, "data": {"sha256": CIFAR10_TEST}}
    return " ".join(protocol_remark(description))


def drawn(total, size, seeds):
    """The papers' subsets in turn, without repeats."""
    return list(dict.fromkeys(i for s in seeds for i in np.random.RandomState(s).choice(total, size, replace=False)))


@pytest.fixture(scope="module")
def many(toy, tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "many.npz"
    np.savez(path, images=np.zeros((10_000, 2, 2, 3), np.uint8), labels=np.arange(10_000) % 3)
    return toy | {"data": str(path)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("autoattack-rand", "adjoint", 8 / 255, 100, 20, 504, 100)),
        ({"norm": "L2"}, ("autoattack-rand", "adjoint", 0.5, 100, 20, 504, 75)),
        ({"attack": "BPDA-EOT"}, ("bpda-eot", "bpda", 8 / 255, 50, 15, 960, 100)),
        ({"horizons": 20, "images": 3, "gradient": "exact"}, ("autoattack-rand", "exact", 8 / 255, 100, 20, 3, 20)),
    ],
)
def test_diffpures_settings(settings, expected, many, tmp_path):
    plan, data = planned(tmp_path, **many, protocol="DiffPure", **settings)
    assert (*plan.combination[1:4], plan.iterations, plan.eot, len(data), plan.defence.purify.horizon) == expected
    assert (plan.defence.purify.clips, plan.options.last_draw) == (False, True)
    assert (plan.draws, plan.options.scoring) == ((150, "ensemble") if "attack" in settings else (10, "mean"))
    theirs = drawn(10_000, 200, range(5)) if "attack" in settings else drawn(10_000, 64, range(8))
    assert list(data.ids) == theirs[: settings.get("images")]


def selected(source, **flags):
    return list(parse_evaluation({}, flags).select_images(source).ids)


def blank(total):
    return Dataset.from_arrays("blank", np.zeros((total, 1, 1, 3), np.uint8), np.arange(total) % 3)


def test_how_many_images_the_protocols_share_with_simpler_choices():
    source = blank(10_000)
    diffpure, lee_kim = (set(selected(source, protocol=name)) for name in ("diffpure", "lee-kim"))
    assert (len(lee_kim & set(range(512))), len(lee_kim & diffpure)) == (29, 81)


def test_other_flags_count_along_diffpures_subsets():
    source, theirs = blank(10_000), drawn(10_000, 64, range(40))

    def taken(**flags):
        return selected(source, protocol="diffpure", **flags)

    assert taken(images=2000) == theirs[:2000]
    assert taken(images=100, offset=450) == theirs[450:550]
    assert taken(images=300, classes=1) == [i for i in theirs if i % 3 == 1][:300]
    assert taken(subset_seed=3) == drawn(10_000, 64, range(3, 11))
    assert taken(images=512, subset_size=512) == drawn(10_000, 512, [0])
    assert sorted(taken(images=10_000)) == list(range(10_000))
    assert selected(blank(50_000), protocol="diffpure", crop=224) == drawn(50_000, 16, range(32))


def test_a_small_data_set_gives_what_its_subsets_hold():
    assert selected(blank(100), protocol="diffpure") == drawn(100, 64, range(8))
    assert selected(blank(20), protocol="diffpure") == drawn(20, 20, [0])
    with pytest.raises(InputError, match="has 20 images, which is too few to select 21"):
        selected(blank(20), protocol="diffpure", images=21)


@pytest.mark.parametrize(
    ("settings", "departures"),
    [
        ({"protocol": "diffpure"}, None),
        ({"protocol": "diffpure", "images": 504}, None),
        ({"protocol": "diffpure", "images": 512}, "images (protocol: 8 subsets of 64)"),
        ({"protocol": "diffpure", "attack": "bpda-eot"}, None),
        (
            {"protocol": "diffpure", "attack": "autoattack-rand,bpda-eot"},
            "images (protocol: 5 subsets of 200 for bpda-eot); scoring (protocol: ensemble for bpda-eot)",
        ),
        ({"protocol": "lee-kim"}, None),
        ({"protocol": "lee-kim", "purifier": "multi-round"}, None),
        ({"protocol": "lee-kim", "purifier": "diffpure,multi-round"}, "scoring (protocol: mean for diffpure)"),
        (
            {"protocol": "lee-kim", "purifier": "multi-round", "sampler": "ddpm", "draws": 5, "subset_seed": 1},
            "subset_seed (protocol: 0); draws (protocol: 10); the sampler of multi-round (protocol: posterior)",
        ),
        ({"protocol": "lee-kim", "purifier": "diffpure:clip=true"}, "the clip of diffpure:clip=true (protocol: false)"),
    ],
)
def test_the_report_names_each_departure_and_no_other(settings, departures, many, tmp_path):
    text = remark(tmp_path, **many, **settings)
    follows = f"The run follows the {settings['protocol']} protocol"
    assert text == follows + (f", except in these settings: {departures}." if departures else ".")


def test_a_folder_keeps_its_subsets_when_the_other_attack_joins(many, tmp_path):
    settings = many | {"protocol": "diffpure", "attack": "bpda-eot", "images": 100}
    first = open_evaluation(parse_evaluation({}, settings, tmp_path), tmp_path)
    first.folder.describe(first.description.as_json())
    both = parse_evaluation({}, settings | {"attack": "bpda-eot,autoattack-rand"}, tmp_path)
    assert list(open_evaluation(both, tmp_path).job.data.ids) == drawn(10_000, 200, [0])[:100]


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
    assert (plan.view.purify.sampler.stride, plan.defence.purify.clips, plan.options.scoring) == (5, False, "mean")
    assert list(data.ids) == drawn(10_000, 512, [0])


def steps_of(purify):
    return [(step.level, step.after) for step in purify.sampler.steps(purify.horizon)]


def test_lee_and_kims_own_defence_and_its_surrogate(many, tmp_path):
    plan, _ = planned(tmp_path, **many, protocol="lee-kim", purifier="multi-round")
    purify, surrogate = plan.defence.purify, plan.view.purify
    assert (purify.sampler.name, plan.options.scoring, plan.draws) == ("posterior", "majority", 10)
    assert steps_of(purify) == [(t, t - 1) for depth in [30] * 4 + [50] * 2 + [125] * 2 for t in range(depth, 0, -1)]
    assert steps_of(surrogate) == [(30, 0), (50, 0), (125, 100), (100, 75), (75, 50), (50, 25), (25, 0)]
    assert len({step.t for step in surrogate.sampler.steps(125)}) == 7  # Each step has noise of its own.

    def signal(level):
        return np.exp(-0.1 * level / 1000 - 9.95 * (level / 1000) ** 2)

    # For Gaussian data, a round's mean is its input times the posterior's gain, however many steps it takes.
    gain = np.prod(
        [signal(t) * support.VARIANCE / (signal(t) * support.VARIANCE + 1 - signal(t)) for t in (30, 50, 125)]
    )
    keys, x = jaxpure.image_keys(0, [0]), jnp.full((1, 2, 2, 3), 50.0)
    outputs, tangents = jax.jvp(lambda x: surrogate(keys, x), [x], [jnp.ones_like(x)])
    np.testing.assert_allclose(tangents, gain, rtol=1e-4)
    assert outputs.min() > 1
    longer = planned(tmp_path, **many, protocol="lee-kim", purifier="multi-round", surrogate=10)[0].view.purify
    assert steps_of(longer)[:4] == [(30, 20), (20, 10), (10, 0), (30, 20)]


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
    assert (plan.defence.purify.horizon, plan.defence.purify.size, plan.threat.budget) == (150, 256, 4 / 255)
    plan, theirs = planned(tmp_path, **settings, protocol="lee-kim", purifier="multi-round")
    assert (plan.iterations, plan.defence.purify.horizon, plan.defence.purify.size) == (20, 200, 256)
    assert list(theirs.ids) == list(data.ids)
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
    assert (marks["images"], marks["horizons"]) == ("* protocol: 5 subsets of 200", "* default: 100 for diffpure")
    latex = (tmp_path / "latex/evaluate_paper.tex").read_text()
    assert "except in these settings: images (protocol: 5 subsets of 200); iterations (protocol: 50)" in latex
    assert "its mean logits over 150 noise samples" in latex
    assert "ensemble" in set(pd.read_csv(tmp_path / "evaluate.csv").scoring)
    assert (
        "protocol was diffpure and is now"
        in cli("evaluate", *flags(settings | {"protocol": "lee-kim"}), "--out", tmp_path).err
    )


def test_the_function_takes_a_protocol_and_keywords_override_it():
    purify, x = jaxpure.diffusion_purifier(support.score, 10), support.images(2)
    result = jaxpure.evaluate(purify, support.logits, x, x.mean((1, 2)).argmax(1), protocol="lee-kim", iterations=1)
    row = result.table.iloc[0]
    assert (row.attack, row.gradient, row.eot, row.iterations, row.images) == ("pgd", "surrogate", 20, 1, 2)
