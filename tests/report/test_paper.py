"""The table, the findings and the figures that a page opens with."""

import re

import numpy as np
import pytest
from scipy import stats

import jaxpure
from jaxpure.report import evaluations
from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from tests import support
from tests.report.stored import keeping, measured, stored, table_of, values


def test_a_row_per_purifier_a_column_per_attack_and_the_worst_case_last():
    run = stored(
        measured(keeping(a=10, b=2)),
        measured(keeping(a=8), attack="staged"),
        measured(keeping(a=15, c=19), attack="a/long/path/to/a_file.npz", gradient="none", iterations=np.nan),
    )
    table = table_of(run)
    assert table.header == ["purifier", "clean", "pgd (exact)", "staged", "attack 1", "worst case", "seconds", "calls"]
    assert values(table) == [
        ["a", "100.0", "50.0", "40.0", "75.0", "40.0"],
        ["b", "100.0", "10.0", "–", "–", "10.0"],
        ["c", "100.0", "–", "–", "95.0†", "95.0†"],
    ]
    assert "Attack 1 is a/long/path/to/a_file.npz." in table.notes
    first, lead, *others = content_of([run]).findings
    assert first.startswith(
        "At L∞ 0.1, “a” has the highest robust accuracy of the 2 ranked defences: 40.0% [21.9%, 61.3%] on 20 images"
    )
    assert lead.startswith("At L∞ 0.1, the advantage of “a” over the next best defence, “b”, is 30.0 percentage points")
    assert others == [
        "At L∞ 0.1, no single attack on “a” is stronger than staged (exact), under which the accuracy is 40.0%.",
        "At L∞ 0.1, no attack on “c” had access to the purifier in this run. The accuracy under such a non-adaptive "
        "attack is not a robust accuracy.",
    ]


@pytest.mark.parametrize(
    ("kept", "says"),
    [
        (10, "“a” has no advantage over the next best defence, “b”, on the 10 images that they share."),
        (8, "“a” has no advantage over the next best defence, “b”, on the 10 images that they share."),
        (5, "is 30.0 percentage points on the 10 images that they share, which is not significant"),
    ],
)
def test_a_lead_on_fewer_images_is_judged_on_the_images_that_both_defences_have(kept, says):
    stopped_early = {"a": keeping(a=8)["a"][:10]}
    first, lead, *_ = content_of([stored(measured(stopped_early), measured(keeping(b=kept)))]).findings
    assert "“a” has the highest robust accuracy" in first and says in lead


def test_a_single_attack_has_intervals_costs_and_a_note_but_no_worst_case():
    table = table_of(stored(measured(keeping(a=10)), measured(keeping(3, b=4), random=True, eot=16, iterations=1)))
    low, high = stats.binomtest(10, 20).proportion_ci(method="wilson")
    assert table.header == ["purifier", "clean", "pgd (exact)", "seconds", "calls"]
    assert table.rows[0][2:] == [f"50.0 [{100 * low:.1f}, {100 * high:.1f}]", "0.25", "100"]
    notes = " ".join(table.notes)
    assert [
        text for text in ("20 images", "1 iteration,", "16 EOT samples", "3 noise samples") if text not in notes
    ] == []


def test_the_best_value_is_bold_unless_it_is_likely_too_high():
    adaptive = measured(keeping(masked=20, a=10, b=10, c=2))
    table = table_of(stored(adaptive, measured(keeping(d=19), gradient="classifier"), failed=["masked"]))
    worst = table.header.index("worst case")
    assert [row[worst] for row in values(table)] == ["100.0‡", "50.0", "50.0", "10.0", "95.0†"]
    assert sorted(row for row, column in table.bold if column == worst) == [1, 2]


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (2, "“b”, is 40.0 percentage points, which is significant"),
        (8, "“b”, is 10.0 percentage points, which is not significant"),
    ],
)
def test_a_lead_is_claimed_only_if_it_survives_the_correction(second, verdict):
    assert verdict in content_of([stored(measured(keeping(b=second, a=10)))]).findings[1]


@pytest.mark.parametrize(
    ("norm", "data", "steps", "order"),
    [
        ("linf", "cifar10", (4, 8, 16), ["L∞ 8/255", "L∞ 4/255", "L∞ 16/255"]),
        ("linf", "imagenet", (4, 8, 16), ["L∞ 4/255", "L∞ 8/255", "L∞ 16/255"]),
        ("linf", "cifar10", (1, 2, 4), ["L∞ 4/255", "L∞ 1/255", "L∞ 2/255"]),
        ("l2", "cifar10", (63.75, 127.5, 255), ["L2 0.5", "L2 0.25", "L2 1"]),
    ],
)
def test_the_standard_budget_leads_and_the_others_are_labelled(norm, data, steps, order):
    records = (measured(keeping(a=9 - place), norm=norm, budget=step / 255) for place, step in enumerate(steps))
    content = content_of([stored(*records, data=data)])
    assert list(content.leads[0].groups[2:5]) == order
    assert content.findings[0].startswith(f"At {order[0]},")
    assert [title in content.findings[-1] for title in order] == [False, True, True]


@pytest.mark.slow
def test_the_figures_show_the_tables_values_and_the_records_images(toy, tmp_path):
    """Darkening changes no class, so the classes under the attacked and the purified images agree."""

    def darker(score, horizon):
        return lambda keys, x: x / horizon

    budgets = [0.001, 8 / 255, 0.1]
    settings = {"purifier": darker, "horizons": [2, 4], "budget": budgets, "iterations": 4, "images": 8}
    records = jaxpure.run("evaluate", tmp_path, **toy, **settings, attack="pgd").records("evaluate")
    joined = content_of([StoredRun.read(tmp_path)]).joined
    figures = {drawn.name: drawn.figure for drawn in evaluations.figures(joined)}
    by_budget = figures["accuracy_by_budget"].axes[0].lines[0].get_xydata().tolist()
    assert by_budget == [[0, 1], [0.001, 1], [8 / 255, 0], [0.1, 0]]
    assert [axis.lines[0].get_xydata().tolist() for axis in figures["accuracy_by_horizon"].axes[:2]] == [
        [[2, 1], [4, 1]],
        [[2, 0], [4, 0]],
    ]
    assert figures["accuracy_by_iteration"].axes[0].get_title().endswith("L∞ 8/255")
    (sheet,) = figures["examples"].axes
    assert sheet.texts[7].get_text() == "attacked by\npgd\nL∞ 8/255"
    clean, attacked, purified = (image.get_array() for image in sheet.images[1:18:6])
    x = jaxpure.load_data(toy["data"])[0][1]
    np.testing.assert_allclose(clean, x, atol=0.5 / 255 + 1e-6)
    np.testing.assert_allclose(abs(attacked - x), 8 / 255, atol=0.5 / 255 + 1e-6)
    np.testing.assert_allclose(purified, attacked / 4, atol=1 / 255)
    (wrong,) = records.query("purifier == 'darker:horizon=4' and budget == 8 / 255 and image == 1").robust.item()
    assert wrong != 1
    assert [text.get_text() for text in sheet.texts[2:21:7]] == ["class 1", f"class {wrong}", f"class {wrong}"]
    page = (tmp_path / "report.html").read_text()
    assert page.index("pgd (exact)") < page.index('id="findings"') < page.index('id="evaluate"')


def test_a_studys_findings_are_few_and_short():
    findings = jaxpure.load_run(support.ROOT / "tests/formats/run-1").findings
    assert 2 <= len(findings) <= 5
    assert max(len(re.findall(r"\d[\d.,]*", finding)) for finding in findings) <= 5
