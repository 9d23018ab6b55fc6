"""The auto attack against closed forms, what it spends, and when it is the default."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.errors import InputError
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.procedures.lineup import Lineup
from jaxpure.evaluation.run import open_evaluation
from tests import support
from tests.attacks.test_strided import mixture_score
from tests.evaluation import linear
from tests.evaluation.linear import DISTANCES, LABELS, X, robust
from tests.evaluation.stopping import interrupted_when
from tests.evaluation.test_staged import CHAIN, reddish
from tests.support import flags, shared

pytestmark = pytest.mark.usefixtures("without_checks")
slow = pytest.mark.slow
BUDGET = 2 / 255
TRUTH = (DISTANCES > BUDGET).mean()


def broken_by(result):
    counts = (each.split() for each in result.table.broken_by[0].split(", "))
    return {name: int(count) for name, count in counts}


def test_the_images_leave_room_to_err_on_both_sides():
    assert 0.1 < TRUTH < 0.5


@pytest.mark.parametrize(
    ("purifier", "mirrors", "gradient"),
    [
        (linear.partly_detached, False, "straight-through"),
        (linear.mirrored_through_a_table, True, "spsa"),
        pytest.param(linear.rounded, False, "straight-through", marks=slow),
        pytest.param(linear.mirrored_and_rounded, True, "straight-through", marks=slow),
        pytest.param(linear.rippled, False, "bpda", marks=slow),
        pytest.param(linear.mirrored_on_the_host, True, "spsa", marks=slow),
    ],
)
def test_a_masked_gradient_changes_nothing(purifier, mirrors, gradient):
    """Each purifier leaves 8-bit images as they are or mirrors them, so the linear classifier's closed form holds."""
    result = jaxpure.evaluate(purifier, linear.logits, linear.mirrored(X) if mirrors else X, LABELS, budget=BUDGET)
    assert (robust(result), result.warnings) == ([TRUTH], [])
    counts = broken_by(result)
    assert (max(counts, key=counts.get), sum(counts.values())) == (gradient, len(X) * (1 - TRUTH))


@pytest.mark.parametrize(
    "classifier",
    [
        pytest.param(lambda x: 1e25 * linear.logits(x), marks=slow),
        pytest.param(lambda x: 1e-25 * linear.logits(x), marks=slow),
        pytest.param(lambda x: linear.logits(linear.rounded(None, x)), marks=slow),
    ],
    ids=["huge", "tiny", "rounding"],
)
def test_the_form_of_the_classifiers_outputs_changes_nothing(classifier):
    result = jaxpure.evaluate(None, classifier, X, LABELS, budget=BUDGET)
    assert (robust(result), result.warnings) == ([TRUTH], [])


def test_probabilities_that_round_to_0_and_1_are_refused():
    with pytest.raises(
        InputError, match=r"probabilities that round to 0 and 1 on \d+ of 16 images.*Remove the classifier's softmax"
    ):
        jaxpure.evaluate(None, lambda x: jax.nn.softmax(100 * linear.logits(x)), X, LABELS)


@slow
def test_a_classifier_without_any_gradient_falls_to_the_black_box_search():
    def on_the_host(x):
        return jax.pure_callback(linear.logits, jax.ShapeDtypeStruct((len(x), 5), x.dtype), x)

    result = jaxpure.evaluate(None, on_the_host, X, LABELS, budget=8 * DISTANCES.max(), iterations=40)
    assert broken_by(result) == {"square": len(X)}


@pytest.mark.parametrize("output", [lambda logits: logits, jax.nn.softmax], ids=["logits", "probabilities"])
def test_a_restart_finds_the_class_that_is_nearest_but_ranks_last(output):
    """Class 1 is out of reach but next in rank. Class 2 is far behind, and only it depends on the pixels much."""

    def logits(x):
        red, green, _ = (x.mean((1, 2)) - 0.5).T
        return jnp.stack([10 + 0 * red, 9 + 5 * red, -20 + 400 * green], 1)

    assert robust(jaxpure.evaluate(None, lambda x: output(logits(x)), reddish([0]), [0], norm="l2", budget=0.61)) == [0]


@pytest.mark.parametrize(("norm", "budget"), [("linf", 0.03), pytest.param("l2", 0.35, marks=slow)])
def test_behind_gaussian_noise_it_reaches_the_optimum(norm, budget):
    """The scoring's own error is binomial, since the images are fixed."""
    labels, draws = linear.distances(X, classes=2)[0], 400
    result = jaxpure.evaluate(linear.gaussian(0.2), linear.two_logits, X, labels, norm=norm, budget=budget, draws=draws)
    expected = linear.accuracy_under_noise(X, 0.2, budget, norm)
    assert 0.2 < expected.mean() < 0.8
    assert abs(robust(result)[0] - expected.mean()) < 3 * np.sqrt((expected * (1 - expected)).sum() / draws) / len(X)


@slow
@pytest.mark.parametrize(("mirrors", "takes_spsa"), [(False, False), (True, True)])
def test_an_expensive_purifier_is_probed_only_if_the_other_gradients_fail(mirrors, takes_spsa):
    purified = []

    def on_the_host(x):
        purified.append(len(x))
        return linear.mirrored(x) if mirrors else x

    @jax.custom_jvp
    def hidden(x):
        return jax.pure_callback(on_the_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    hidden.defjvps(lambda change, *_: change)  # That is right only without the mirror.
    row = DISTANCES.argmax(keepdims=True)
    x = linear.mirrored(X[row]) if mirrors else X[row]
    jaxpure.evaluate(lambda keys, x: hidden(x), linear.logits, x, LABELS[row], budget=BUDGET)
    assert (sum(purified) > 10 * 128) == takes_spsa


@pytest.mark.parametrize(("iterations", "eot"), [(10, 2), pytest.param(100, 8, marks=slow)], ids=["short", "raced"])
def test_on_a_chain_it_costs_little_more_than_the_staged_attack(iterations, eot):
    x, options = reddish(np.linspace(0.05, 0.35, 8)), {"iterations": iterations, "eot": eot, "budget": 0.1, "draws": 20}
    result = jaxpure.evaluate(CHAIN, support.logits, x, [0] * 8, attack=["auto", "staged"], **options)
    auto, staged, _ = robust(result)
    assert 0.2 < auto <= staged + 0.05 < 0.8
    assert result.cost.attack_calls[0] <= 1.25 * result.cost.attack_calls[1]


def curved_logits(x):
    """Logits that are far apart, and whose gradient in blue follows the noise, so that other noise ends elsewhere."""
    red, green, _ = support.logits(x).T
    return jnp.stack([red, green + jnp.sin(99 * x[..., 2]).mean((1, 2)) / 10, 0 * red - 9], 1)


def test_a_short_attack_on_a_chain_ends_where_the_staged_attack_does():
    options = {"attack": ["auto", "staged"], "iterations": 10, "eot": 2, "budget": 0.1, "draws": 1}
    auto, staged = jaxpure.evaluate(CHAIN, curved_logits, reddish([0.1, 0.4]), [0, 0], **options).attacked.values()
    assert len(np.unique(staged[..., 2])) > 2
    np.testing.assert_array_equal(auto, staged)


@pytest.mark.parametrize(
    ("logits", "breaker"),
    [
        (lambda x: support.logits(linear.rounded(None, x)), "straight-through"),
        pytest.param(lambda x: 1e-25 * support.logits(x), "one-step", marks=slow),
        pytest.param(lambda x: support.logits(jnp.int32(255 * x) / 255), "square", marks=slow),
    ],
    ids=["rounding", "tiny", "integers"],
)
def test_a_short_attack_on_a_chain_is_not_misled_by_the_form_of_the_classifier(logits, breaker):
    """The first image is misclassified as it is, and the budget far exceeds the margin of the others."""
    result = jaxpure.evaluate(CHAIN, logits, reddish([-0.3, 0.05, 0.05]), [0] * 3, iterations=40, eot=2, budget=0.2)
    assert (robust(result), broken_by(result)) == ([0], {breaker: 2, "clean": 1})


def test_a_rating_sample_that_no_step_moves_does_not_stop_a_short_attack_on_a_chain():
    """Half of the noise samples are always right. The budget is enough to break all the others."""

    def logits(keys, x):
        is_stuck = jax.vmap(jax.random.bernoulli)(keys)
        return jnp.where(is_stuck[:, None], jnp.float32([1, 0, 0]), support.logits(x))

    x = reddish([0.1] * 8)
    result = jaxpure.evaluate(CHAIN, logits, x, [0] * 8, iterations=20, eot=1, budget=0.15, draws=1)
    assert (support.logits(result.attacked.popitem()[1]).argmax(1) != 0).all()


@pytest.mark.parametrize(("iterations", "eot", "samples"), [(60, 6, 64), (200, 20, 64)])
def test_cheaper_ratings_do_not_weaken_the_test_that_stops_an_image(toy, tmp_path, iterations, eot, samples):
    settings = parse_evaluation(
        toy | {"purifier": f"{__name__}:CHAIN", "images": 1}, {"iterations": iterations, "eot": eot}
    )
    lineup = Lineup(open_evaluation(settings, tmp_path).job.plans[0])
    assert lineup.rating_draws * (1 + lineup.confirmations_after(0)) == samples


@slow
def test_an_image_stops_when_it_is_broken_or_has_converged_and_within_the_dry_runs_bound(tmp_path):
    settings = {"purifier": CHAIN, "classifier": lambda x: support.logits(x)[:, :2], "budget": 0.1, "eot": 4}
    settings |= {"data": (reddish([0.05, 0.45]), [0, 0])}
    bound = jaxpure.run("evaluate", tmp_path, **settings, dry_run=True).evaluations
    records = jaxpure.run("evaluate", tmp_path, **settings).records("evaluate")
    assert list(records.broken_by) == ["one-step", ""]
    assert records.gradients[0] == 10 < records.gradients[1] < 200
    assert json.loads((tmp_path / "run.json").read_text())["evaluations"] < bound


@slow
def test_no_image_depends_on_the_others_or_on_the_batch():
    def attacked(rows, batch):
        options = {"budget": 0.02, "iterations": 30, "eot": 2, "batch": batch}
        return jaxpure.evaluate(support.noisy, linear.logits, X[rows], LABELS[rows], **options).attacked.popitem()[1]

    np.testing.assert_allclose(attacked(slice(3), 2), attacked(slice(None), 16)[:3], atol=1e-6)


@slow
def test_it_resumes_after_every_save(toy, tmp_path):
    options = {"purifier": "tests.support:noisy", "images": 3, "budget": 0.005, "iterations": 30, "eot": 2}
    settings, saves = parse_evaluation(toy | options, {}), []

    def every_seventh(progress):
        saves.append((progress.stage, progress.search is None))
        return len(saves) % 7 == 0

    def execute(name):
        open_evaluation(settings, tmp_path / name).execute(lambda total: lambda done: None)
        with np.load(next(tmp_path.glob(f"{name}/attacked/*/*.npz"))) as stored:
            return {key: stored[key] for key in stored if key not in ("seconds", "sha256")}

    whole, resumed = execute("whole"), None
    while resumed is None:
        with interrupted_when(every_seventh), contextlib.suppress(KeyboardInterrupt):
            resumed = execute("stopped")
    np.testing.assert_equal(resumed, whole)
    assert {between_stages for _, between_stages in saves[6::7]} == {True, False}


@pytest.mark.parametrize(
    ("given", "attacks"),
    [
        ({}, ("auto",)),
        ({"gradient": "exact"}, ("pgd",)),
        ({"gradient": "bpda", "attack": "auto"}, ("auto",)),
        ({"protocol": "diffpure"}, ("autoattack-rand",)),
        ({"protocol": "diffpure", "gradient": "exact"}, ("autoattack-rand",)),
        ({"protocol": "lee-kim"}, ("pgd",)),
    ],
)
def test_the_default_attack(given, attacks):
    for settings in (parse_evaluation({}, given), parse_evaluation({"evaluate": given}, {})):
        assert settings.as_stored()["attack"] == attacks


def test_the_command_says_which_gradient_broke_how_many(cli, toy, tmp_path):
    settings = toy | {"purifier": "tests.evaluation.linear:rounded", "images": 6, "out": tmp_path}
    result = cli("evaluate", *flags(settings))
    assert result.status == 0, result.err
    row = pd.read_csv(tmp_path / "evaluate.csv").iloc[0]
    assert list(row[["attack", "gradient", "iterations", "draws", "robust"]]) == ["auto", "auto", 200, 1, 0]
    assert row.broken_by == "straight-through 6"
    assert row.broken_by in result.out
    assert row.broken_by in (tmp_path / "report.html").read_text()


@slow
@pytest.mark.optimised
def test_resnet20_falls_behind_jpeg():
    data, logits = (
        np.load(shared("data/cifar10_test.npz")),
        jaxpure.load_classifier(shared("data/resnet20-12fca82f.th")),
    )
    first = (data["images"][:16], data["labels"][:16])
    result = jaxpure.evaluate(jaxpure.load_purifier("jpeg"), logits, *first, attack=["auto", "pgd"], iterations=20)
    assert robust(result)[0] == 0 < robust(result)[1] == result.table.clean[0]


@slow
@pytest.mark.parametrize("name", ["lm", "scoreopt:form=n", "mimic:stride=50", "freqpure:rounds=20x2", "adbm"])
def test_it_breaks_the_published_purifiers_where_the_budget_is_ample(name):
    """The budget can turn every image green. MimicDiffusion's sign and Adam's first step have no useful derivative."""
    purify, options = jaxpure.load_purifier(name, mixture_score), {"iterations": 20, "eot": 2, "budget": 0.3}
    result = jaxpure.evaluate(purify, support.logits, reddish([0.25] * 4), [0] * 4, **options)
    assert result.table.clean[0] > 0.8
    assert robust(result) == [0]
