"""The one loop behind `jaxpure.evaluate` and `jaxpure evaluate`."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.attacks import search
from jaxpure.errors import RunError
from jaxpure.evaluation import job
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from jaxpure.evaluation.scoring import run_defence
from jaxpure.inputs import models
from tests import support
from tests.evaluation.stopping import at_iteration, interrupted_when
from tests.support import curved_logits, flags

X = support.images(20)
LABELS = np.asarray(curved_logits(X).argmax(-1))
OPTIONS = {"attack": "apgd-ce", "gradient": "exact,classifier", "budget": 0.01, "iterations": 4, "eot": 2, "draws": 3}
NOISY = "tests.support:noisy"


def evaluate(**options):
    return jaxpure.evaluate({NOISY: support.noisy}, curved_logits, X, LABELS, **OPTIONS | options)


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.table, second.table)
    pd.testing.assert_frame_equal(first.curve, second.curve)
    assert list(first.attacked) == list(second.attacked)
    for key, images in first.attacked.items():
        np.testing.assert_allclose(images, second.attacked[key], atol=1e-6)


@pytest.fixture(scope="module")
def whole():
    return evaluate(batch=8)


@pytest.mark.slow
def test_the_function_and_the_command_work_in_the_same_chunks(whole, cli, tmp_path, monkeypatch):
    chunks, run_chunk = [], job.EvaluationJob.run_chunk
    monkeypatch.setattr(job, "_CHUNK_PIXELS", 0)
    monkeypatch.setattr(job.EvaluationJob, "run_chunk", lambda *a: chunks.append(a[1].rows) or run_chunk(*a))
    assert_same(evaluate(batch=8), whole)

    np.savez(tmp_path / "data.npz", images=X, labels=LABELS)
    inputs = {"purifier": NOISY, "classifier": "tests.support:curved_logits", "data": tmp_path / "data.npz"}
    assert (
        cli("evaluate", *flags(inputs | OPTIONS), "--images", 20, "--batch", 8, "--out", tmp_path / "run").status == 0
    )
    assert chunks == 2 * [range(16), range(16), range(16, 20), range(16, 20)]
    written = pd.read_csv(tmp_path / "run/evaluate.csv", keep_default_na=False, na_values={"iterations": "", "eot": ""})
    pd.testing.assert_frame_equal(written, whole.table, check_dtype=False)


@pytest.mark.slow
def test_the_function_goes_on_inside_an_attack_when_memory_runs_out(whole, monkeypatch, caplog):
    ticks, timed = [], search.run_search.timed

    def shrinking_device(view, attack, count, state):
        if sum(ticks) >= 40 and len(state.clean) * attack.draws.group > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        after, seconds = timed(view, attack, count, state)
        ticks.append((after.iteration - state.iteration).sum())
        return after, seconds

    monkeypatch.setattr(job, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(search.run_search, "timed", shrinking_device)
    result = evaluate(batch=8)
    assert [message[-10:] for message in caplog.messages if "memory" in message] == ["--batch 4.", "--batch 2."]
    assert_same(result, whole)
    interrupted, ticks[:] = sum(ticks), []
    evaluate(batch=2)
    assert interrupted == sum(ticks)  # No tick was taken twice.


def test_a_device_that_fits_nothing_is_named(monkeypatch):
    def full(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(search.run_search, "timed", full)
    with pytest.raises(RunError, match="out of memory even with --batch 1"):
        evaluate(batch=2)


@pytest.mark.slow
def test_each_network_is_built_once_and_as_asked(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(models, "tuned", lambda network, *choices: built.append(choices[0]) or network)
    settings = {"score": str(support.tiny_score_file()), "classifier": "demo-classifier", "data": "demo-images"}
    settings |= {"purifier": "diffusion,gdmp", "images": 1, "precision": "bfloat16", "mean": 0.1, "std": 0.2}
    (chunk, _) = open_evaluation(parse_evaluation(settings, {}), tmp_path / "run").remaining()
    assert (chunk.plan.defence.classify.mean, chunk.plan.defence.classify.std) == ((0.1,) * 3, (0.2,) * 3)
    assert built == ["float32", "bfloat16"]  # The classifier, and the score.


def test_progress_weighs_each_pass_by_its_network_calls(toy, tmp_path):
    """Else the time left would be told from cheap gradients, with the dear ones still to come."""
    options = {"gradient": "classifier,exact", "horizons": 10, "images": 2, "iterations": 3, "eot": 1, "draws": 2}
    run = open_evaluation(parse_evaluation(toy | options, {}), tmp_path / "run")
    scoring, checks = 2 * (10 + 1), 2000
    with_clean_images, after_it = 2 * (3 + 2 * scoring), 2 * (3 * (3 * 10 + 1) + scoring)
    assert [chunk.work - checks for chunk in run.remaining()] == [with_clean_images, after_it]


def test_the_estimate_and_the_progress_include_the_clean_images(without_checks, toy, tmp_path, monkeypatch):
    """Under a cheap attack they are half of the work. Each seed scores them once, however many budgets there are."""
    options = {"gradient": "classifier", "horizons": 10, "images": 2, "iterations": 3, "draws": 2, "batch": 2}
    run = open_evaluation(parse_evaluation(toy | options | {"budget": "0.01,0.02", "seed": "0,1"}, {}), tmp_path)
    estimate, events, timed = run.estimate(), [], run_defence.timed
    monkeypatch.setattr(run_defence, "timed", lambda *arguments: events.append("purified") or timed(*arguments))
    results = [run.job.run_chunk(chunk, events.append) for chunk in run.remaining()]
    batches = 2 * (2 + 1) * 2  # Seeds, two budgets and the clean images, and draws.
    assert estimate.evaluations == sum(result.evaluations for result in results) == batches * 2 * 10
    assert list(itertools.pairwise(events)).count(("purified", 2 * (10 + 1))) == batches


PROGRESS_KEYS = (
    "seconds gradients forwards selections ticks zero not_finite images labels ids member right broken_by curve"
)
SEARCH_KEYS = "tick zero not_finite key x label target finished curve z"


@pytest.mark.parametrize(
    ("attack", "selects", "own_keys"),
    [
        ("pgd", False, ""),
        ("bpda-eot", False, "due iteration checked sum"),
        pytest.param("fab-t", True, "nearest distance", marks=pytest.mark.slow),
        pytest.param("square", True, "lead right", marks=pytest.mark.slow),
    ],
)
def test_each_search_resumes_from_the_keys_of_format_1(attack, selects, own_keys, without_checks, toy, tmp_path):
    """A folder of that format in tests/formats does the same for APGD."""
    settings = parse_evaluation(
        toy | {"purifier": NOISY, "attack": attack, "images": 4, "iterations": 3, "draws": 2, "budget": 0.001}, {}
    )

    def execute(name):
        run = open_evaluation(settings, tmp_path / name)
        run.execute(lambda total: lambda done: None)
        return run.folder.records()["evaluate"]

    with interrupted_when(at_iteration(2)), pytest.raises(KeyboardInterrupt):
        execute("stopped")
    with np.load(next(tmp_path.glob("stopped/attacked/*/*.npz"))) as stored:
        of_search = {f"search.{key}" for key in f"{SEARCH_KEYS} {own_keys}".split()}
        assert set(stored) == {"sha256", *PROGRESS_KEYS.split(), *of_search, *(["lead", "targets"] if selects else [])}
    pd.testing.assert_frame_equal(execute("stopped"), execute("whole"), check_exact=True)
