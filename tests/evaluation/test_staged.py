"""The staged attack: how it divides the iterations, what it hands on, what it costs and what it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft

import jaxpure
from jaxpure.attacks import search
from jaxpure.attacks.ascent import MomentumAscent
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.losses import log_odds_against
from jaxpure.attacks.settings import AttackSettings
from jaxpure.errors import InputError
from jaxpure.evaluation.attack_store import AttackFiles
from jaxpure.evaluation.parsing import parse_evaluation
from jaxpure.evaluation.run import open_evaluation
from tests import support
from tests.attacks.test_strided import mixture_score
from tests.evaluation.stopping import interrupted_when
from tests.evaluation.test_gradient_check import on_the_host
from tests.support import shared

pytestmark = pytest.mark.usefixtures("without_checks")
CHAIN = jaxpure.diffusion_purifier(mixture_score, 100, sampler="posterior", stride=5)
SHORT = {"iterations": 10, "eot": 2, "batch": 8}


def reddish(margins):
    return 0.5 + np.float32(margins)[:, None, None, None] * np.float32([1, 0, 0]) * np.ones((8, 8, 3), np.float32)


@pytest.mark.parametrize(
    ("total", "chain", "expected"),
    [(200, True, [140, 40, 20]), (11, True, [8, 2, 1]), (2, True, [1, 1]), (1, True, [1]), (20, False, [4, 16])],
)
def test_the_stages_share_the_iterations_and_the_last_is_exact(total, chain, expected):
    purify = jaxpure.diffusion_purifier(support.curved_score, 20) if chain else support.noisy
    stages = ATTACKS["staged"].suited_to(purify).stages(AttackSettings(iterations=total), 3, 4, random=True)
    assert [stage.search.iterations for stage in stages] == expected
    assert stages[-1].view is None


def test_its_loss_does_not_saturate():
    logits = np.float32([[2, 1, 0], [200, 0, 0]])
    assert float(log_odds_against(logits, np.array([0, 0]))[0]) == pytest.approx(np.log((np.e + 1) / np.e**2))
    assert jax.grad(lambda f: log_odds_against(f, np.array([0, 0]))[1])(logits)[1].tolist() == [-1, 0.5, 0.5]


def test_each_stage_takes_over_the_images_that_stand_and_its_calls_are_counted(without_keeping, monkeypatch):
    """Image 0 falls to the first stage, and nothing can break image 1."""
    first, last, timed = {}, {}, search.run_search.timed

    def watched(view, attack, ticks, state):
        after, seconds = timed(view, attack, ticks, state)
        first.setdefault(attack.iterations, []).append(state)
        last[attack.iterations] = after
        return after, seconds

    monkeypatch.setattr(search.run_search, "timed", watched)
    x, options = reddish([0.12, 0.45]), SHORT | {"budget": 0.15, "batch": 1, "gradient": ["bpda", "classifier"]}
    result = jaxpure.evaluate(CHAIN, support.logits, x, [0, 0], attack="staged", **options)
    rows = result.table[["gradient", "iterations", "eot", "clean", "robust"]].values.tolist()
    assert rows == [["exact", 10, 2, 1, 0.5]] * 3
    assert result.gradient is None
    assert list(result.curve.iteration) == list(range(10))

    assert {iterations: len(states) for iterations, states in first.items()} == {7: 2 * 7, 2: 2, 1: 1}
    for earlier, later in ((7, 2), (2, 1)):
        np.testing.assert_array_equal(first[later][0].clean, x[1:])
        np.testing.assert_array_equal(first[later][0].memory.velocity, last[earlier].memory.velocity)
    np.testing.assert_array_equal(first[2][0].memory.z, last[7].memory.z)
    one_step, strided, exact, rating = 7 * 8 * 3, 2 * 2 * (20 + 2 * 5), 2 * 60, 2 * 20
    fell, stood = one_step + (1 + 3) * rating, one_step + strided + exact + 3 * rating
    assert result.cost.attack_calls[0] == (fell + stood) / 2
    assert stood <= 10 * 2 * 60 / 2  # Half of exact PGD's calls, even for an image that takes every stage.


def test_a_stage_that_makes_things_worse_is_undone(monkeypatch):
    margin_by_iterations = {2: [0.04], 8: [0.06]}
    monkeypatch.setattr(MomentumAscent, "candidates", lambda self, _: [reddish(margin_by_iterations[self.iterations])])
    result = jaxpure.evaluate(None, support.logits, reddish([0.05]), [0], attack="staged", budget=0.01, iterations=10)
    np.testing.assert_allclose(result.attacked["none", "staged", "exact"], reddish([0.04]), atol=1e-6)


@pytest.mark.slow
def test_a_few_wrong_draws_do_not_count_as_a_fall(monkeypatch):
    """Each draw is a coin's toss. Two are wrong one time in 4, and with six more to confirm them, one in 256."""
    saved = []
    monkeypatch.setattr(AttackFiles, "save", lambda self, plan, rows, data, progress: saved.append(progress))
    monkeypatch.setattr(AttackFiles, "load", lambda self, plan, rows, data: saved[-1] if saved else None)
    options = SHORT | {"attack": "staged", "budget": 1e-6, "batch": 2048}
    jaxpure.evaluate(support.noisy, lambda x: support.logits(x)[:, :2], reddish([0] * 2048), [0] * 2048, **options)
    assert 2 <= (saved[-1].broken_by == 0).sum() <= 16


def assert_as_strong_as_exact_pgd_for_half_the_calls(purify, logits, images, labels, budget):
    result = jaxpure.evaluate(purify, logits, images, labels, attack=["staged", "pgd"], budget=budget, **SHORT)
    staged, pgd, _ = result.table.query("scoring == 'mean'").robust
    assert 0.05 < staged <= pgd < result.table.clean[0] - 0.1
    assert result.cost.attack_calls[0] <= result.cost.attack_calls[1] / 2


def test_it_leaves_no_more_than_exact_pgd_on_a_small_network(without_keeping):
    purify, x = jaxpure.diffusion_purifier(support.score, 20, sampler="posterior"), support.images(32)
    labels = np.asarray(support.curved_logits(x).argmax(1))
    assert_as_strong_as_exact_pgd_for_half_the_calls(purify, support.curved_logits, x, labels, 0.01)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_leaves_no_more_than_exact_pgd_for_half_the_calls(without_keeping):
    """On real images and ResNet-20, behind the exact score of a Gaussian with those images' spectrum."""
    data, basis = np.load(shared("data/cifar10_test.npz")), np.float32(fft.dct(np.eye(32), norm="ortho", axis=0))
    spectrum = jax.jit(lambda x, basis: jnp.einsum("ah,bw,nhwc->nabc", basis, basis, x))
    variances = jnp.square(spectrum(data["images"][:1000] / 127.5 - 1, basis)).mean(0)

    def score(x, s):
        return spectrum(support.gaussian_score(variances)(spectrum(x, basis), s), basis.T)

    purify = jaxpure.diffusion_purifier(score, 20, sampler="posterior")
    logits, first = (
        jaxpure.load_classifier(shared("data/resnet20-12fca82f.th")),
        (data["images"][:32], data["labels"][:32]),
    )
    assert_as_strong_as_exact_pgd_for_half_the_calls(purify, logits, *first, 2 / 255)


@pytest.mark.slow
def test_it_resumes_in_any_stage(toy, tmp_path):
    options = {"attack": "staged", "horizons": 10, "images": 4, "budget": 0.005, "draws": 2}
    settings = parse_evaluation(toy | SHORT | options, {})

    def at(place):
        return lambda saved: (saved.stage, saved.search and saved.search.iteration.min()) == place

    def execute(name):
        run = open_evaluation(settings, tmp_path / name)
        run.execute(lambda total: lambda done: None)
        with np.load(next(tmp_path.glob(f"{name}/attacked/*/*.npz"))) as stored:
            return {key: stored[key] for key in stored if key not in ("seconds", "sha256")}  # Times enter the hash.

    whole = execute("whole")
    for place in [(0, 7), (1, 1), (2, None)]:
        with interrupted_when(at(place)), pytest.raises(KeyboardInterrupt):
            execute("stopped")
    np.testing.assert_equal(execute("stopped"), whole)


def test_it_passes_a_purifier_that_hides_its_gradient():
    result = jaxpure.evaluate(
        jaxpure.load_purifier("jpeg:quality=100"), support.logits, reddish([0.02]), [0], attack="staged", **SHORT
    )
    assert (result.table.clean[0], result.table.robust[0]) == (1, 0)


def test_a_purifier_without_a_gradient_is_sent_to_another_attack():
    with pytest.raises(InputError, match="Use --gradient bpda with an attack other than staged"):
        jaxpure.evaluate(on_the_host, support.logits, reddish([0.02]), [0], attack="staged")
