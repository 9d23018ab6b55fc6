"""--max-calls: each attack is shortened to the same cost, whatever the purifier's own cost is."""

import numpy as np
import pytest

import jaxpure
from jaxpure.errors import InputError
from jaxpure.report.leaderboard.boards import boards_of
from jaxpure.report.leaderboard.entry_files import read_entries
from tests import support

pytestmark = pytest.mark.usefixtures("without_checks", "without_keeping")
UNBREAKABLE = 0.5 + np.float32([0.45, 0, 0]) * np.ones((1, 8, 8, 3), np.float32)


def chain(steps):
    return jaxpure.diffusion_purifier(support.curved_score, 20, sampler="posterior", stride=20 // steps)


def evaluated(purifier, **keywords):
    return jaxpure.evaluate(purifier, support.logits, UNBREAKABLE, [0], budget=0.01, draws=2, **keywords)


def lengths(result):
    return result.table.query("scoring == 'mean' and eot.notna()")[["iterations", "eot"]].to_numpy().tolist()


def test_a_longer_chain_gets_a_shorter_attack_of_the_same_cost():
    """A gradient of k steps takes 3k calls, and PGD has 10 iterations for each EOT sample."""
    result = evaluated({"short": chain(2), "long": chain(20), "none": None}, attack="pgd", max_calls=300)
    assert lengths(result) == [[25, 2], [5, 1], [200, 1]]
    assert list(result.cost.attack_calls) == [300, 300, 0]


def test_the_auto_attack_counts_its_cheap_gradients_and_keeps_a_given_eot():
    """Of 10 iterations, 3 take 4 × 2 one-step gradients of 3 calls, and 7 take 2 smoothed gradients of 30."""
    lm = jaxpure.load_purifier("lm", support.curved_score)
    assert lengths(evaluated(lm, max_calls=3 * 24 + 7 * 60, eot=2)) == [[10, 2]]


def test_the_cap_counts_the_baseline_pass_of_bpda_eot():
    """With 8 iterations it purifies the clean image twice and then 8 iterates, each in 2 calls."""
    result = evaluated(chain(2), attack="bpda-eot", eot=1, max_calls=20)
    assert lengths(result) == [[8, 1]]
    assert list(result.cost.attack_calls) == [20]


def test_a_cap_below_one_iteration_is_refused():
    with pytest.raises(InputError, match=r"--max-calls 59 is too low .* needs 60 network .* give --max-calls 600"):
        evaluated(chain(20), attack="pgd", max_calls=59)


@pytest.mark.slow
def test_entries_under_one_cap_share_a_board_and_their_folder_refuses_another_cap(cli, toy, tmp_path):
    given = [*support.flags(toy), "--protocol", "standard", "--images", 2, "--draws", 2, "--out", tmp_path / "run"]
    given += ["--purifier", "diffusion:horizon=2,diffusion:horizon=8"]
    assert cli("evaluate", *given, "--max-calls", 60).status == 0
    entries = read_entries(tmp_path / "run/leaderboard.json")
    (board,) = boards_of(entries)
    departures = {each.setting: each.value for each in board.departures}
    assert departures["max_calls"] == "60"
    assert not departures.keys() & {"iterations", "eot"}
    assert all("--max-calls 60" in entry.command for entry in entries)
    assert "max_calls was 60 and is now 90" in cli("evaluate", *given, "--max-calls", 90).err
