import doctest
import inspect
import re
import runpy
import sys

import pytest

import jaxpure
from jaxpure import blocks
from tests import support
from tests.support import ROOT

PUBLIC = {name: getattr(jaxpure, name) for name in jaxpure.__all__}
PUBLIC |= {f"blocks.{name}": getattr(blocks, name) for name in blocks.__all__}
FUNCTIONS = [name for name, member in PUBLIC.items() if callable(member) and not isinstance(member, type)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_each_argument_and_its_result(name):
    text = inspect.getdoc(PUBLIC[name])
    as_written = inspect.signature(inspect.unwrap(PUBLIC[name]))  # `with_keywords` lists settings in place of **.
    assert [each for each in as_written.parameters if f"{each}:" not in text] == []
    assert "Returns:" in text


@pytest.mark.parametrize("name", [*FUNCTIONS, "blocks", "InputError"])
def test_docstring_examples(name):
    (example,) = doctest.DocTestFinder(recurse=False).find(PUBLIC[name], name, globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_the_tutorial_prints_what_it_says():
    result = doctest.testfile(str(ROOT / "docs" / "python.md"), module_relative=False, encoding="utf-8")
    assert result.attempted > 10
    assert not result.failed


@pytest.mark.parametrize("page", ["pytorch.md", "evaluate.md"])
def test_the_page_prints_what_it_says(page):
    result = doctest.testfile(str(ROOT / "docs" / page), module_relative=False, encoding="utf-8")
    assert (result.attempted >= 5, result.failed) == (True, 0)


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jaxpure.__all__ if f"`{name}" not in page or not getattr(jaxpure, name).__doc__] == []


def test_the_version_is_that_of_the_changelog_and_the_citation():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1]
    cited = re.search(r"^version: (.*)", (ROOT / "CITATION.cff").read_text(encoding="utf-8"), re.M)[1]
    assert newest == cited == jaxpure.__version__


def anchors_in(page):
    """GitHub's anchor for each heading outside a code block."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


def broken_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    return [
        (target.name, anchor)
        for target, anchor in targets
        if not target.exists() or anchor and anchor not in anchors_in(target)
    ]


def test_links_in_the_docs_lead_to_a_file_and_a_heading(tmp_path):
    (tmp_path / "page.md").write_text("# The `first` one\n[a](#the-first-one) [b](page.md#second) [c](absent.md)")
    assert broken_links(tmp_path / "page.md") == [("page.md", "second"), ("absent.md", "")]
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


@pytest.mark.parametrize("script", sorted((ROOT / "converters").glob("*.py")), ids=lambda path: path.stem)
def test_converter_scripts_reach_the_command(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", [script.name, "absent.pth", "--out", str(tmp_path / "model")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(script), run_name="__main__")
    assert "absent.pth is not a file" in capsys.readouterr().err


def test_the_slices_of_the_slow_tests_cover_each_one_once():
    tests, commits = list(range(100)), [f"9fdbec{digit:x}" for digit in range(support.SLICES)]
    assert sorted(test for commit in commits for test in support.slice_of(tests, commit)) == tests
