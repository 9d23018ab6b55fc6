"""An evaluation whose gradients keep their activations: its counts, its batch, and that no decision changes."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.devices import memory
from jaxpure.evaluation import forecast
from jaxpure.evaluation.attack_progress import AttackProgress, Spent
from jaxpure.evaluation.checks import Checker
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.procedures.lineup import Lineup
from jaxpure.evaluation.run import open_evaluation
from tests import support
from tests.diffusion.test_activations import MIB
from tests.evaluation.stopping import at_iteration, interrupted_when

counted_score = support.CountedScore()


def wrapped_chain(score):
    chain = jaxpure.diffusion_purifier(score, 5)
    return lambda keys, x: chain(keys, x)


def opened(settings, out):
    return open_evaluation(parse_evaluation(settings, {}), out)


def execute(run):
    run.execute(lambda work: lambda finished: None)
    return json.loads((run.folder.path / "run.json").read_text())["evaluations"]


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "pgd", "budget": 1e-4},
        pytest.param({"attack": "pgd", "gradient": "strided,surrogate,bpda,adjoint"}, marks=pytest.mark.slow),
        pytest.param({"attack": "diffattack", "budget": 1e-4}, marks=pytest.mark.slow),
        pytest.param({"attack": "auto", "iterations": 10, "budget": 1e-4}, marks=pytest.mark.slow),
        pytest.param({"attack": "pgd", "purifier": f"{__name__}:wrapped_chain"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_counts_the_passes_that_it_makes(options, toy, tmp_path, request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("without_checks")
    sizes = {"horizons": 12, "images": 2, "iterations": 2, "eot": 2, "draws": 1, "batch": 4}
    run = opened(toy | sizes | {"score": f"{__name__}:counted_score"} | options, tmp_path)
    run.remaining()
    counted_score.take()
    assert execute(run) == sum(counted_score.take())


@pytest.mark.slow
def test_work_that_was_recomputed_still_counts_so_after_resuming(without_checks, toy, tmp_path, monkeypatch):
    settings = toy | {"attack": "pgd", "horizons": 5, "images": 2, "iterations": 4, "eot": 1, "budget": 1e-4}
    for stop, most_kept_steps in ((1, 0), (3, 5)):
        with monkeypatch.context() as patch, interrupted_when(at_iteration(stop)), pytest.raises(KeyboardInterrupt):
            patch.setattr("jaxpure.attacks.defence.MOST_KEPT_STEPS", most_kept_steps)
            execute(opened(settings, tmp_path))
    execute(run := opened(settings, tmp_path))
    assert run.folder.records()["evaluate_cost"].attack_calls[0] == 2 * 5 * (3 + 2 + 2 + 2)


def wide_run(toy, out, **options):
    """A run whose exact gradient would keep 5 x 24 MiB a state."""
    settings = toy | {"score": "tests.diffusion.test_activations:wide_score", "attack": "pgd", "horizons": 5}
    return opened(settings | {"images": 8, "eot": 2, "batch": 8} | options, out)


@pytest.mark.parametrize(
    ("mebibytes", "batch", "keeps"),
    [(2000, 8, True), (1000, 4, True), pytest.param(200, 8, False, marks=pytest.mark.slow)],
)
def test_the_batch_gives_way_to_a_small_machine(mebibytes, batch, keeps, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_control_group_limits", lambda: [mebibytes * MIB * jax.local_device_count()])
    job = wide_run(toy, tmp_path).job
    (plan,) = job.plans
    assert (job.batch, plan.as_run(plan.stages[0], 8).keeps) == (batch, keeps)


@pytest.mark.slow
def test_the_forecast_has_the_memory_of_a_cheap_stage_that_keeps_more_than_the_exact_one(toy, tmp_path):
    job = wide_run(toy, tmp_path, attack="auto", horizons=40, images=1, batch=2, iterations=10).job
    assert 2 * 5 * 24 * MIB < forecast.memory_needed(job.plans[0], job.data) < 2 * 256 * MIB


def test_no_budget_depends_on_the_memory(toy, tmp_path, monkeypatch):
    def budgets(limit):
        monkeypatch.setattr(memory, "_control_group_limits", lambda: [limit])
        job = opened(toy | {"attack": "auto", "horizons": 3, "images": 2, "iterations": 20}, tmp_path).job
        (plan,), data = job.plans, job.data
        lineup, keeps = Lineup(plan), plan.as_run(plan.stages[0], 2).keeps
        progress = AttackProgress.at(data.ids, data.labels, data.floats())
        progress.spent = Spent(gradients=10**5, spared_calls=3e5 * keeps, spared_score_calls=3e5 * keeps)
        monkeypatch.setattr(plan.procedure, "gradient_to_check", lambda progress, rows: None)
        allowance = Checker(plan, data, progress, np.arange(2), 2)._allowance
        return keeps, (lineup.cap, list(map(lineup.calls_of, lineup.stages)), plan.procedure.most_work, allowance)

    (keeps, roomy), (keeps_too, tight) = budgets(2**40), budgets(1)
    assert (keeps, keeps_too) == (True, False)
    assert roomy == tight


@pytest.mark.slow
def test_auto_and_its_checks_decide_the_same_whether_or_not_they_keep(monkeypatch):
    purify, x = jaxpure.diffusion_purifier(support.curved_score, 12, sampler="posterior"), support.images(4)

    def evaluate():
        labels = support.logits(x).argmax(1)
        return jaxpure.evaluate(purify, support.logits, x, labels, budget=0.003, iterations=40, eot=2, batch=8)

    kept = evaluate()
    monkeypatch.setattr(memory, "_control_group_limits", lambda: [1])
    recomputed = evaluate()
    assert kept.cost.attack_calls[0] < 0.9 * recomputed.cost.attack_calls[0]
    assert kept.cost.check_calls[0] < recomputed.cost.check_calls[0]
    for table in ("table", "curve", "checks"):
        pd.testing.assert_frame_equal(getattr(kept, table), getattr(recomputed, table), atol=1e-4)
    np.testing.assert_allclose(*(next(iter(each.attacked.values())) for each in (kept, recomputed)), atol=1e-6)
