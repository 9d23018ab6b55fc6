import ast
import doctest
import re
import runpy
import sys

import pytest

import jaxpure
from tests.support import ROOT

LAYERS = [
    {"errors", "protocols", "files", "download", "devices", "hosts", "settings"},
    {"kernels"},
    {"diffusion", "models"},
    {"purifiers"},
    {"attacks", "checkpoints", "data"},
    {"analysis", "training"},
    {"report", "runs", "checks"},
    {"cli"},
]


def test_imports_point_one_way():
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "jaxpure").glob("*/*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        upward = [m for m in modules if m.startswith("jaxpure.") and rank[m.split(".")[1]] > rank[path.parent.name]]
        assert upward == [], path


@pytest.mark.parametrize("name", ["audit", "diffusion_purifier", "evaluate", "gains", "load_purifier", "pgd"])
def test_docstring_examples(name):
    (example,) = doctest.DocTestFinder().find(getattr(jaxpure, name), name, globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_the_tutorial_prints_what_it_says():
    result = doctest.testfile(str(ROOT / "docs" / "python.md"), module_relative=False, encoding="utf-8")
    assert result.attempted > 10
    assert not result.failed


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in jaxpure.__all__ if f"`{name}" not in page or not getattr(jaxpure, name).__doc__] == []


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page


@pytest.mark.parametrize("script", sorted((ROOT / "converters").glob("*.py")), ids=lambda path: path.stem)
def test_converter_scripts_reach_the_command(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", [script.name, "absent.pth", "--out", str(tmp_path / "model")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(script), run_name="__main__")
    assert "absent.pth is no file" in capsys.readouterr().err
