import json
import re
import shutil

import pandas as pd
import pytest

from jaxpure.kernels.cpu import library
from jaxpure.report.latex import latex
from jaxpure.report.text import Display
from tests import support
from tests.support import flags

STUDY = """
images = 24
control_images = 12
horizons = [200]
stride = 10
[trajectory]
[injection]
method = "tangent"
check_images = 12
epsilons = [1e-2]
[horizon]
horizons = [20, 200]
[damping]
alphas = [0.5]
steps = [40, 80]
[sensitivity]
lanczos = 2
"""
COLUMNS = {
    "trajectory": "coupling horizon t mean median p90",
    "injection": "coupling horizon epsilon q ratio",
    "injection_summary": "coupling horizon epsilon early late rho",
    "horizon": "coupling horizon input_clean input_attacked clean attacked damage both",
    "damping": "coupling horizon alpha steps clean attacked damage both",
    "sensitivity": "horizon t rms_gain worst_gain",
}


@pytest.mark.slow
@pytest.mark.draws
def test_a_whole_study(cli, toy, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    out, data = tmp_path / "run", shutil.copy(toy["data"], tmp_path / "<b>[red]é.npz")
    arguments = ["run", tmp_path / "study.toml", *flags(toy | {"data": data}), "--out", out]
    planned = cli(*arguments, "--dry-run")
    assert not out.exists()
    result = cli(*arguments)
    assert result.status == 0, result.err
    assert result.out.splitlines()[-1] == f"Report: {out / 'report.html'}"
    evaluations = json.loads((out / "run.json").read_text())["evaluations"]
    assert json.loads((out / "run.json").read_text())["kernels"] == []  # The models are the user's own functions.
    assert f"{evaluations:,} network evaluations" in planned.out
    assert f"{evaluations:,}/{evaluations:,}" in result.err

    tables = {name: pd.read_csv(out / f"{name}.csv") for name in COLUMNS}
    for name, columns in COLUMNS.items():
        assert set(columns.split()) <= set(tables[name])
        assert (out / "latex" / f"{name.removesuffix('_summary')}.tex").exists()
    assert set(tables["injection"].query("coupling == 'shared'").epsilon) == {0, 0.01}
    assert pd.read_csv(out / "injection_check.csv").largest.max() < 1e-3
    assert set(zip(tables["damping"].alpha, tables["damping"].steps, strict=True)) == {(1, 0), (0.5, 40), (0.5, 80)}
    assert (set(tables["horizon"].input_clean), set(tables["horizon"].input_attacked)) == ({1}, {0})
    assert list(tables["sensitivity"].dropna(subset="worst_gain").t) == [180, 100, 20]
    for suffix in ("png", "pdf"):
        assert [int(path.name[6:8]) for path in sorted(out.glob(f"figures/figure*.{suffix}"))] == list(range(2, 13))

    page = (out / "report.html").read_text()
    differs = "significantly different from its control"
    assert re.search(rf"With independent noise[^<]*The peak is not {differs}", page)
    assert re.search(rf"With shared noise[^<]*has no peak[^<]*compared with 0 with no attack[^<]*is {differs}", page)
    assert re.search(rf"With independent noise[^<]*early steps is significantly larger[^<]*not {differs}", page)
    assert re.search(r"With shared noise[^<]*early steps is significantly smaller", page)
    assert "&lt;b&gt;[red]é.npz" in page
    assert "<b>[red]é.npz" in result.out
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_one_experiment_on_one_image(cli, toy, tmp_path):
    settings = {"score": toy["score"], "data": toy["data"], "images": 1, "horizons": 10, "out": tmp_path / "run"}
    assert cli("injection", *flags(settings), "--method", "tangent").status == 0
    table = pd.read_csv(tmp_path / "run/injection.csv")
    assert (set(table.epsilon), set(table.coupling)) == ({0}, {"shared"})
    assert list(table.ratio) == pytest.approx([support.chain_gain(t) for t in range(9, 0, -1)], rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trajectory", "--horizons", "0.1"], "write 100"),
        (["horizon", "--budget", "8"], "8/255"),
        (["injection", "--coupling", "indepedent"], "Did you mean 'independent'"),
        (["injection", "--data", "absent.npz"], "absent.npz is not a file"),
        (["injection", "--data", "demo-images", "--images", "2", "--score", "demo-classifier"], "is a classifier"),
        (["run", "papr"], "neither a study file nor the name of a built-in study"),
        (["run", "paper", "--probes", "3"], "which this study does not run"),
        (["report", "absent"], "no records"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert message in result.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_demo_runs_on_the_real_model(cli, hub_weights, tmp_path):
    result = cli("demo", "--images", 1, "--stride", 25, "--batch", 1, "--out", tmp_path / "demo")
    assert result.status == 0, result.err
    assert "This is a preview" in result.out
    assert "<strong>Preview.</strong>" in (tmp_path / "demo/report.html").read_text()
    assert json.loads((tmp_path / "demo/run.json").read_text())["kernels"] == [f"fused-cpu ({library.load()})"]
    rho = pd.read_csv(tmp_path / "demo/injection_summary.csv").set_index("coupling").rho
    assert rho["independent"] > 1 > rho["shared"]
    assert result.out.split()[-1] == str(tmp_path / "demo/report.html")
    table = pd.read_csv(tmp_path / "demo/robustness/evaluate_paper.csv").set_index(["purifier", "attack"])
    assert table.robust["JPEG", "auto"] == 0 < table.robust["JPEG", "pgd"]
    assert "gradient" in table.failed_checks["JPEG", "pgd"]
    assert table.clean["Diffusion", "auto"] > 0.5
    assert "<strong>Preview.</strong>" in (tmp_path / "demo/robustness/report.html").read_text()


def test_list_names_the_defaults(cli):
    assert {"ddpm-cifar10", "cifar10-resnet56", "cifar10", "paper", "ddim"} <= set(cli("list").out.split())


def test_latex_keeps_text_as_text():
    assert r"a\_b \& 5\% \textbackslash{}x $\rho$ \\" in latex(Display("t", "title", ["h"], [[r"a_b & 5% \x ρ"]]))
    assert r"use -{}-attack -- \\" in latex(Display("t", "title", ["h"], [["use --attack –"]]))
