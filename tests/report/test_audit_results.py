"""The committed results of the audit agree with each other and with the manual."""

import pandas as pd
import pytest

from experiments.audit import AUDITED
from jaxpure.report.attack_checks import FAILED
from jaxpure.report.leaderboard.boards import PAGE, boards_of, build_leaderboard
from jaxpure.report.leaderboard.entry_files import read_entries
from jaxpure.report.paper_table import NOT_ADAPTIVE
from jaxpure.report.text import estimate
from tests.support import ROOT

RESULTS = ROOT / "experiments" / "leaderboard"
ROWS = pd.read_csv(RESULTS / "attacks.csv").to_dict("records")
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])


def cell(row, column):
    return estimate(row, column, lambda share: f"{100 * share:.1f}")


def attacked_cell(row, attack):
    marks = NOT_ADAPTIVE * (row[f"{attack}_gradient"] == "classifier")
    marks += FAILED * pd.notna(row[f"{attack}_failed_checks"])
    return f"{cell(row, f'{attack}_robust')} {marks}".strip()


def measured_cells(row):
    return [row["purifier"], cell(row, "clean"), attacked_cell(row, "authors"), attacked_cell(row, "auto")]


def test_every_audited_purifier_has_a_result():
    assert [row["name"] for row in ROWS] == list(AUDITED)


@each_row
def test_the_manual_has_the_measured_accuracies_with_their_marks(row):
    assert f"| {' | '.join(measured_cells(row))} |" in (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")


@each_row
def test_an_entry_has_the_accuracies_of_its_row(row):
    (entry,) = read_entries(RESULTS / f"{row['name']}.json")
    assert (entry.name, entry.clean.value, entry.robust.value) == (row["purifier"], row["clean"], row["auto_robust"])


def test_the_entries_share_one_board_and_the_page_is_up_to_date(tmp_path):
    """`jaxpure report experiments/leaderboard --out experiments/leaderboard` draws the page again."""
    (board,) = boards_of([entry for path in RESULTS.glob("*.json") for entry in read_entries(path)])
    assert len(board.entries) == len(ROWS)
    build_leaderboard([RESULTS], tmp_path)
    assert (tmp_path / PAGE).read_text(encoding="utf-8") == (RESULTS / PAGE).read_text(encoding="utf-8")
