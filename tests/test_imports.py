"""The import order of docs/architecture.md."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "jaxpure"
# From the top. A part may import from itself and from the layers below, but not from the others of its own layer.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"api"},
    {"report", "blocks"},
    {"checks"},
    {"study", "evaluation", "certificates", "training", "pictures"},
    {"runs"},
    {"inputs"},
    {"attacks"},
    {"threats"},
    {"checkpoints", "data"},
    {"purifiers", "pytorch"},
    {"models"},
    {"diffusion"},
    {"kernels"},
    {"devices", "contracts", "torch_files"},
    {"storage", "settings", "protocols", "intervals"},
    {"names", "input_warnings", "activity"},
    {"errors"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imported_parts(source):
    """The files and folders directly under jaxpure that some source imports from, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would escape this test."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("jaxpure.")}


def against_the_order(part, source):
    return {other for other in imported_parts(source) - {part} if DEPTH[other] <= DEPTH[part]}


def test_imports_point_one_way():
    paths = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert set(paths.values()) == set(DEPTH)
    found = {path: against_the_order(part, path.read_text(encoding="utf-8")) for path, part in paths.items()}
    assert {path: parts for path, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    "source",
    ["from jaxpure.evaluation.job import A", "from jaxpure import evaluation", "def f():\n  import jaxpure.evaluation"],
)
def test_each_form_of_import_is_seen(source):
    assert against_the_order("study", source) == against_the_order("runs", source) == {"evaluation"}
    assert against_the_order("report", source) == set()


def test_help_does_not_import_jax():
    program = "import sys; sys.modules['jax'] = None; import jaxpure.__main__"
    result = subprocess.run(
        [sys.executable, "-c", program, "injection", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stderr
    assert "epsilons" in result.stdout


def test_an_evaluation_and_its_report_import_no_slow_part_of_scipy():
    modules = "import sys, numpy, jaxpure.cli.process, jaxpure.evaluation.run, jaxpure.report.build, jaxpure.intervals"
    program = f"{modules}; jaxpure.intervals.mean_share(numpy.arange(2)); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, check=True)
    assert {"scipy.stats", "scipy.special", "scipy.sparse", "scipy.fft"}.isdisjoint(result.stdout.split())
