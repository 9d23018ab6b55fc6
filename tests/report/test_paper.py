"""The table and the findings that a page opens with."""

import re

import numpy as np
import pytest

import jaxpure
from jaxpure.report.content import read_run
from jaxpure.report.paper_table import paper_table
from jaxpure.report.robustness_figures import robustness_figures
from jaxpure.report.robustness_findings import robustness_findings
from tests import support
from tests.evaluation.test_sweeps import records_of, summarized


def keeping(**counts):
    """Each purifier is right on so many of the first 20 images."""
    return {name: np.arange(20)[:, None] < count for name, count in counts.items()}


def test_a_row_per_purifier_a_column_per_attack_and_the_worst_case_last():
    tables = summarized(
        records_of(keeping(a=10, b=2)),
        records_of(keeping(a=8), attack="staged"),
        records_of(keeping(a=15, c=19), attack="a/long/path/to/a_file.npz", gradient="none"),
    )
    table = paper_table(tables)
    assert table.header == ["purifier", "clean", "pgd (exact)", "staged", "attack 1", "worst case"]
    assert table.rows == [
        ["a", "100.0", "50.0", "40.0", "75.0", "40.0"],
        ["b", "100.0", "10.0", "–", "–", "10.0"],
        ["c†", "100.0", "–", "–", "95.0", "95.0"],
    ]
    assert r"a\_\allowbreak{}file.npz" in table.latex()
    first, *others = robustness_findings(tables)
    assert first.startswith("At L∞ 0.1, a keeps most: 40.0% [21.9%, 61.3%] of 20 images")
    assert others == [
        "No attack on a leaves less than staged (exact), at 40.0%.",
        "No attack of this run saw c, so what is left there is not a robust accuracy.",
    ]


@pytest.mark.parametrize(
    ("second", "verdict"), [(2, "40.0 points over b holds"), (8, "10.0 points over b cannot be told")]
)
def test_a_lead_is_claimed_only_if_it_survives_the_correction(second, verdict):
    assert verdict in robustness_findings(summarized(records_of(keeping(b=second, a=10))))[1]


def test_many_attacks_go_on_in_a_second_block():
    latex = paper_table(summarized(*(records_of(keeping(a=1), attack=f"m:a{n}") for n in range(6)))).latex()
    assert re.findall(r"tabular\}\{@\{\}(l\w+)", latex) == ["lrrrr", "lrrrr"]


@pytest.mark.slow
def test_the_figures_show_the_tables_values_and_the_records_images(toy, tmp_path):
    """Darkening changes no class, so the classes under the attacked and the purified images agree."""

    def darker(score, horizon):
        return lambda keys, x: x / horizon

    settings = {"purifier": darker, "horizons": [2, 4], "budget": [0.001, 0.03], "iterations": 4, "images": 8}
    result = jaxpure.run("evaluate", tmp_path, **toy, **settings, attack="pgd")
    tables, records = (
        {name: read(name) for name in names}
        for read, names in ((result.table, result.table_names), (result.records, result.record_names))
    )
    figures = {
        drawn.name: drawn.figure for drawn in robustness_figures(tables, records, read_run(tmp_path)[2].horizons)
    }
    assert figures["accuracy_by_budget"].axes[0].lines[0].get_xydata().tolist() == [[0, 1], [0.001, 1], [0.03, 0]]
    assert [axis.lines[0].get_xydata().tolist() for axis in figures["accuracy_by_horizon"].axes[:2]] == [
        [[2, 1], [4, 1]],
        [[2, 0], [4, 0]],
    ]
    (sheet,) = figures["examples"].axes
    clean, attacked, purified = (image.get_array() for image in sheet.images[1:18:6])
    x = jaxpure.load_data(toy["data"])[0][1]
    np.testing.assert_allclose(clean, x, atol=0.5 / 255 + 1e-6)
    np.testing.assert_allclose(abs(attacked - x), 0.03, atol=0.5 / 255 + 1e-6)
    np.testing.assert_allclose(purified, attacked / 4, atol=1 / 255)
    (wrong,) = (
        records["evaluate"].query("purifier == 'darker:horizon=4' and budget == 0.03 and image == 1").robust.item()
    )
    assert wrong != 1
    assert [text.get_text() for text in sheet.texts[2:21:7]] == ["class 1", f"class {wrong}", f"class {wrong}"]
    page = (tmp_path / "report.html").read_text()
    assert page.index("worst case") < page.index('id="findings"') < page.index('id="evaluate"')


def test_a_studys_findings_are_few_and_short():
    findings = jaxpure.load_run(support.ROOT / "tests/formats/run-1").findings
    assert 2 <= len(findings) <= 5
    assert max(len(re.findall(r"\d[\d.,]*", finding)) for finding in findings) <= 5
