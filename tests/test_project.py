import doctest
import re
import runpy
import sys

import pytest

import jaxpure
from tests.support import ROOT


@pytest.mark.parametrize("name", sorted(set(jaxpure.__all__) - {"InputError", "image_keys", "load_run", "load_score"}))
def test_docstring_examples(name):
    (example,) = doctest.DocTestFinder(recurse=False).find(getattr(jaxpure, name), name, globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says():
    result = doctest.testfile(str(ROOT / "docs" / "python.md"), module_relative=False, encoding="utf-8")
    assert result.attempted > 10
    assert not result.failed


def test_the_page_on_pytorch_prints_what_it_says():
    result = doctest.testfile(str(ROOT / "docs" / "pytorch.md"), module_relative=False, encoding="utf-8")
    assert (result.attempted > 5, result.failed) == (True, 0)


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in jaxpure.__all__ if f"`{name}" not in page or not getattr(jaxpure, name).__doc__] == []


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page


@pytest.mark.parametrize("script", sorted((ROOT / "converters").glob("*.py")), ids=lambda path: path.stem)
def test_converter_scripts_reach_the_command(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", [script.name, "absent.pth", "--out", str(tmp_path / "model")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(script), run_name="__main__")
    assert "absent.pth is no file" in capsys.readouterr().err
