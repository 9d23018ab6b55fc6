"""The LaTeX of a report, as text and as pdflatex sets it."""

import re
import shutil
import subprocess

import pytest

from jaxpure.report.content import content_of
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.latex import latex
from tests import support
from tests.report.stored import keeping, measured, stored, table_of

LABELS = [r"[Ours] 5% & $x^2$ #1 \input{none} ~λ=0.3", "*" + "W" * 60, "a_b/c.py:make:strength=0.25"]


def crowded():
    """Two classifiers with 9 purifiers each, under two norms and three attacks."""
    results = keeping(2, **{name: 3 + place for place, name in enumerate([*LABELS, *"abcdef"])})
    return [
        stored(
            *(measured(results, attack=attack, norm=norm, random=True) for attack in ("pgd", "apgd-ce", "staged")),
            name=f"{classifier} {norm}",
            classifier=classifier,
            inputs={"classifier": {"sha256": classifier}},
            failed=["a"],
        )
        for classifier in ("first", "second")
        for norm in ("linf", "l2")
    ]


def test_the_best_value_is_bold_and_its_interval_is_below_it():
    (best,) = re.findall(r".*textbf\{60.*", latex(table_of(stored(measured(keeping(a=3, b=12))))))
    assert r"\textbf{60.0}\\{}\raisebox{0.7ex}{\tiny [38.7, 78.1]}" in best
    assert best.startswith("{}b &")


def test_columns_that_do_not_fit_continue_in_a_block_with_their_threat_model():
    runs = [
        stored(*(measured(keeping(a=3), attack=name, norm=norm) for name in ("pgd", "staged", "square")), name=norm)
        for norm in ("linf", "l2")
    ]
    blocks = latex(table_of(*runs)).split(r"\toprule")[1:]
    assert [re.findall(r"multicolumn\{(\d)\}\{c\}\{(\w)", block) for block in blocks] == [
        [("4", "L")],
        [("4", "L"), ("2", "c")],
    ]


@pytest.fixture(scope="module")
def displays():
    stored_runs = ([StoredRun.read(support.ROOT / "tests/formats" / name)] for name in ("run-1", "certificates-2"))
    return [
        each for content in map(content_of, (crowded(), *stored_runs)) for each in (*content.leads, *content.displays)
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_every_table_compiles_and_keeps_within_the_page(columns, displays, tmp_path):
    preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}"
    (tmp_path / "all.tex").write_text("\n".join([preamble, *map(latex, displays), r"\end{document}"]), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert (result.returncode, re.findall("Overfull.*", result.stdout)) == (0, []), result.stdout[-1000:]
