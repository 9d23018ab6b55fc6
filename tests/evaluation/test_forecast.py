"""A dry run's time, on a clock by which a score call and the classifier take known times."""

import pytest

import jaxpure
from jaxpure.attacks.search import run_search
from jaxpure.evaluation.scoring import run_defence
from jaxpure.purifiers.cost import score_calls

CALL, CLASSIFIER = 1.0, 7.0
IMAGES, ITERATIONS, EOT, DRAWS = 2, 3, 2, 5
SCORINGS = 2 * DRAWS  # Of the attacked and of the clean image.


@pytest.fixture
def timed_chains(monkeypatch):
    """The score calls of every chain that was run. A gradient takes three times as long as a purification."""
    lengths = []

    def seconds(defence):
        lengths.append(score_calls(defence.purify))
        return lengths[-1] * CALL + CLASSIFIER

    monkeypatch.setattr(run_defence, "timed", lambda defence, keys, x: (None, len(x) * seconds(defence)))
    monkeypatch.setattr(
        run_search,
        "timed",
        lambda view, search, ticks, state: (None, len(state.clean) * search.draws.count * 3 * seconds(view)),
    )
    return lengths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("purifier", "steps", "longest_run"),
    [("diffusion:horizon=6", 6, 6), ("diffusion:horizon=100", 100, 4), ("multi-round:rounds=40x2", 80, 8)],
)
def test_a_long_chains_time_is_told_from_short_ones(purifier, steps, longest_run, timed_chains, toy, tmp_path):
    sizes = {"images": IMAGES, "iterations": ITERATIONS, "eot": EOT, "draws": DRAWS}
    cost = jaxpure.run({"evaluate": {}}, tmp_path, dry_run=True, purifier=purifier, attack="pgd", **toy, **sizes)
    assert cost.seconds == pytest.approx(IMAGES * (3 * ITERATIONS * EOT + SCORINGS) * (steps * CALL + CLASSIFIER))
    assert max(timed_chains) == longest_run


def test_an_attack_on_the_classifier_is_timed_itself(timed_chains, toy, tmp_path):
    sizes = {"images": IMAGES, "iterations": ITERATIONS, "draws": DRAWS}
    cost = jaxpure.run({"evaluate": {}}, tmp_path, dry_run=True, gradient="classifier", **toy, **sizes)
    assert cost.seconds == pytest.approx(IMAGES * (3 * ITERATIONS * CLASSIFIER + SCORINGS * (100 * CALL + CLASSIFIER)))
