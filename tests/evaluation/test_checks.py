"""Each check has a case that fails it and a sound one that passes, and a failure is marked wherever the row stands."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.evaluation import job
from jaxpure.evaluation.verdicts import checks_table
from tests import support
from tests.evaluation import linear
from tests.evaluation.linear import DISTANCES, LABELS, X
from tests.evaluation.test_staged import reddish
from tests.evaluation.test_sweeps import records_of
from tests.support import flags

slow = pytest.mark.slow
BUDGET = 2 / 255


def evaluate(purifier=None, logits=linear.logits, **options):
    return jaxpure.evaluate(
        purifier, logits, X, LABELS, **{"attack": "pgd", "budget": BUDGET, "iterations": 8} | options
    )


def results(evaluation):
    return dict(zip(evaluation.checks.check, evaluation.checks.result, strict=True))


def failed(evaluation):
    return {name for name, result in results(evaluation).items() if result == "failed"}


@pytest.mark.parametrize("attack", ["auto", pytest.param("apgd-t", marks=slow), pytest.param("fab-t", marks=slow)])
def test_a_sound_attack_passes_all_that_apply(attack):
    """FAB returns the clean image where it fails, which is no sign of a weak attack."""
    result = evaluate(attack=attack, iterations=30)
    assert results(result) == dict.fromkeys(["unbounded", "converged", "gradient", "black-box"], "passed")
    assert (set(result.checks.images), set(result.table.failed_checks), result.warnings) == ({4}, {""}, [])


@slow
@pytest.mark.parametrize(
    "options",
    [{"target": 1}, {"norm": "l2", "budget": 0.08, "quantize": True}, {"attack": "square", "iterations": 3000}],
    ids=str,
)
def test_a_sound_attack_passes_under_other_threat_models(options):
    assert set(results(evaluate(**{"attack": "auto", "iterations": 30} | options)).values()) == {"passed"}


def test_a_defence_that_fails_far_from_the_images_loses_one_check_and_not_the_run(caplog):
    result = evaluate(lambda keys, x: jnp.where(x < 0.1, jnp.nan, x))
    assert [name for name, verdict in results(result).items() if verdict == "not run"] == ["unbounded"]
    assert "The unbounded check on the purifier was skipped" in caplog.text


def test_a_failure_that_noise_could_explain_is_inconclusive():
    row = {"purifier": "a", "attack": "pgd", "gradient": "exact", "budget": 0.1, "seed": 0, "affordable": 1}
    measured = {"check": ["converged", "eot"], "found": 3.0, "reference": 10.0, "error": [1.0, 2.0]}
    table = checks_table(records_of({"a": np.ones((1, 1), bool)}, random=True), pd.DataFrame(row | measured))
    assert list(table.result) == ["not run", "failed", "inconclusive", "not run", "not run"]
    assert table.passed.isna().tolist() == [True, False, True, True, True]


def test_a_sound_gradient_passes_where_rounding_erases_one_step():
    assert results(evaluate(linear.rounded, gradient="straight-through", step=0.4 / 255))["gradient"] == "passed"


def test_a_zero_gradient_fails_three():
    result = evaluate(linear.rounded)
    assert failed(result) == {"unbounded", "gradient", "black-box"}
    assert result.checks.set_index("check").value.to_dict() == {
        "unbounded": 1,
        "converged": 0,
        "gradient": 0,
        "black-box": 1,
    }
    assert set(result.table.failed_checks) == {"unbounded, gradient, black-box"}


@slow
@pytest.mark.parametrize("purifier", [linear.rippled, linear.partly_detached])
def test_a_useless_gradient_that_is_not_zero_fails(purifier):
    assert {"gradient", "black-box"} <= failed(evaluate(purifier))


def test_an_attack_that_stops_halfway_has_not_converged():
    """Two steps of a quarter of the budget find half of a linear margin's fall."""
    result = jaxpure.evaluate(
        None, linear.two_logits, X, linear.distances(X, classes=2)[0], attack="pgd", budget=BUDGET, iterations=2
    )
    assert result.checks.set_index("check").value["converged"] == pytest.approx(0.5, abs=1e-3)
    assert "converged" in failed(result)


def noisy_slopes(keys, x, spread=6):
    """The identity on average, but each draw has another slope for every pixel, so one gradient is mostly noise."""
    return x + spread * (x - 0.5) * jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)


@pytest.mark.parametrize(("eot", "verdict"), [(1, "failed"), pytest.param(32, "passed", marks=slow)])
def test_too_few_eot_samples_fail(eot, verdict):
    options = {"attack": "pgd", "budget": 0.02, "iterations": 20, "eot": eot, "batch": 64}
    result = jaxpure.evaluate(noisy_slopes, support.logits, reddish([0.1] * 4), [0] * 4, **options)
    assert results(result)["eot"] == verdict


def test_a_gradient_that_is_noisy_but_sound_on_average_passes():
    options = {"attack": "pgd", "budget": 0.02, "iterations": 20, "eot": 1, "batch": 64}
    result = jaxpure.evaluate(
        lambda keys, x: noisy_slopes(keys, x, spread=3), support.logits, reddish([0.1] * 4), [0] * 4, **options
    )
    assert results(result)["gradient"] == "passed"


@slow
def test_a_sound_attack_on_a_random_defence_passes_all_five():
    labels = linear.distances(X, classes=2)[0]
    result = jaxpure.evaluate(linear.gaussian(0.2), linear.two_logits, X, labels, budget=0.02)
    assert list(results(result).values()) == ["passed"] * 5


def test_an_attack_that_leaves_no_survivor_fails_none():
    result = evaluate(linear.rounded, gradient="bpda", budget=2 * DISTANCES.max())
    assert (set(result.checks.result), set(result.checks.passed), result.warnings) == ({"no survivor"}, {True}, [])


def test_a_check_that_costs_too_much_is_not_run_and_the_others_stay_within_the_minimum():
    chain = jaxpure.diffusion_purifier(support.score, 50)
    result = jaxpure.evaluate(chain, support.logits, reddish([0.3]), [0], attack="pgd", iterations=1, eot=1, draws=1)
    skipped = result.checks.query("result == 'not run'")
    assert {"eot", "black-box"} <= set(skipped.check) != set(result.checks.check)
    assert skipped.passed.isna().all()
    assert 0 < result.cost.check_calls[0] <= 2000


@slow
def test_a_long_attacks_checks_take_a_tenth_of_its_calls_at_most(without_keeping):
    chain, x = jaxpure.diffusion_purifier(support.score, 10), reddish([0.3] * 32)
    result = jaxpure.evaluate(chain, support.logits, x, [0] * 32, attack="pgd", iterations=100, eot=2)
    assert set(result.checks.result) == {"passed"}
    assert 2000 / 32 < result.cost.check_calls[0] <= result.cost.attack_calls[0] / 10


@slow
def test_outside_attacks_are_checked_too():
    def idle(logits, keys, x, labels, *, norm, budget):
        return x

    result = evaluate(attack=idle, attacked={"file": X}, budget=2 * DISTANCES.max())
    failures = result.checks.query("result == 'failed'").groupby("attack").check.agg(set).to_dict()
    assert failures == {"idle": {"unbounded", "converged", "black-box"}, "file": {"black-box"}}


@slow
def test_the_verdicts_do_not_depend_on_the_chunks(monkeypatch):
    whole = evaluate(linear.rippled, batch=2)
    monkeypatch.setattr(job, "_CHUNK_PIXELS", 0)
    monkeypatch.setattr(job, "_FEWEST_CHUNK_IMAGES", 3)
    pd.testing.assert_frame_equal(evaluate(linear.rippled, batch=2).checks, whole.checks, rtol=1e-3)


def test_a_failed_row_is_marked_and_not_ranked(cli, toy, tmp_path):
    masked = "tests.evaluation.linear:rounded"
    settings = toy | {"purifier": f"none,{masked}", "attack": "pgd", "images": 12, "iterations": 4, "out": tmp_path}
    result = cli("evaluate", *flags(settings))
    assert result.status == 0, result.err
    checks = pd.read_csv(tmp_path / "evaluate_checks.csv")
    assert list(checks)[:7] == ["purifier", "attack", "gradient", "budget", "check", "value", "passed"]
    assert checks.groupby("purifier").passed.all().to_dict() == {"none": True, masked: False}
    page = (tmp_path / "report.html").read_text()
    assert page.index("<td>100.0‡ <small>") < page.index("Checks of each attack") < page.index('id="findings"')
    assert r"{@{}c@{}}100.0$^\ddagger$" in (tmp_path / "latex/evaluate_paper.tex").read_text()
    assert r"100.0\%$^\ddagger$" in (tmp_path / "latex/evaluate.tex").read_text()
    first, second = jaxpure.load_run(tmp_path).findings
    assert first.startswith(f"At L∞ 8/255, the attacks on “{masked}” failed a check")
    assert masked not in second

    # One sound attack vouches for the worst case.
    assert cli("evaluate", *flags(settings), "--gradient", "bpda").status == 0
    table = pd.read_csv(tmp_path / "evaluate_paper.csv").query("purifier == @masked").set_index("gradient")
    assert table.failed_checks.notna().to_dict() == {"exact": True, "bpda": False, "all": False}


def test_bpda_is_not_blamed_where_it_beats_the_exact_gradient():
    def sawtooth(keys, x):
        """It hardly changes the image, but reverses every gradient."""
        return linear.rounded(keys, x) - 1e-3 * (x - linear.rounded(keys, x))

    result = evaluate(sawtooth, gradient=["exact", "bpda"], quantize=True)
    exact, bpda, _ = linear.robust(result)
    assert (result.gradient.cosine[0], 0 < bpda < exact) == (pytest.approx(-1), True)
    assert not [warning for warning in result.warnings if "cosine" in warning]
