"""All of `benchmarks.everything` at a tiny size, as a bare machine runs it: offline, from a checkout and a pack."""

import io
import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import jaxpure
from benchmarks import pack, packed
from benchmarks.time_plan import CHECKS, GROWING
from jaxpure.checkpoints.loading import read_model
from jaxpure.errors import InputError
from tests.support import ROOT, tiny_score_file

pytestmark = pytest.mark.slow

BARE_MACHINE = """
import sys

sys.modules.update(dict.fromkeys(["tensorflow_datasets", "diffusers", "ott", "platformdirs", "importlib_resources"]))


def offline(event, arguments):
    if event == "socket.getaddrinfo" or event == "socket.connect" and isinstance(arguments[1], tuple):
        raise OSError("This machine is offline.")


sys.addaudithook(offline)
"""
TINY_DOCTOR = {
    "trials.py": "CONFIG = NCSNppConfig(image_size=16, widths=(32, 32), blocks=1)",
    "doctor.py": "SECONDS = _TRIAL_SECONDS = 1800.0",
}


def make_pack(folder, monkeypatch, *flags):
    """Pack a copy of the tiny score model, and delete the copy."""
    score = shutil.copy(tiny_score_file(), folder)
    inputs = ["--score", score, "--classifier", "demo-classifier", "--data", "demo-images", "--images", "3"]
    monkeypatch.setattr(sys, "argv", ["pack", *inputs, "--out", str(folder / "pack.zip"), *flags])
    pack.main()
    os.remove(score)
    return folder / "pack.zip"


def start_on_a_bare_machine(folder, *flags):
    """The checkout has neither the built kernel nor the bundled models. PyTorch does not compile, for speed."""
    left_out = shutil.ignore_patterns("*.so", "__pycache__", "demo_*")
    for part in ("jaxpure", "benchmarks"):
        shutil.copytree(ROOT / part, folder / part, ignore=left_out)
    (folder / "sitecustomize.py").write_text(BARE_MACHINE)
    for name, line in TINY_DOCTOR.items():
        with (folder / "jaxpure" / "checks" / name).open("a") as source:
            print(line, file=source)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAXPURE_")}
    environment |= {"PYTHONPATH": str(folder), "HOME": str(folder), "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "benchmarks.everything", "--out", "out", "--tiny", "--minutes", "120", *flags]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, **streams)


def test_a_pack_over_the_limit_is_not_written(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="the checkout .* over 5 MiB"):
        make_pack(tmp_path, monkeypatch, "--limit", "5")
    assert not list(tmp_path.glob("*.zip"))


def test_everything_runs_from_the_pack_and_resumes_on_a_bare_machine(tmp_path, monkeypatch):
    path = make_pack(tmp_path, monkeypatch)
    inputs, manifest = packed.unpack(path, tmp_path / "unpacked"), packed.read_manifest(path)
    np.testing.assert_equal(jaxpure.load_data(inputs["data"]), jaxpure.load_data("demo-images", 3))
    assert read_model(inputs["classifier"]).identity() == read_model("demo-classifier").identity()
    assert 1e-4 < manifest["rounding"]["evaluation"] < 1e-2

    flags, output = ("--pack", path, "--score", inputs["score"]), ""
    with start_on_a_bare_machine(tmp_path / "first", *flags) as first:
        for line in first.stdout:
            output += line
            if line.startswith("horizon, horizon-4: up to image 1"):
                first.terminate()
    assert (first.returncode, output.splitlines()[-1]) == (1, "Stopped."), output
    came_back = shutil.copy(tmp_path / "first" / "out" / "results.zip", tmp_path)
    shutil.rmtree(tmp_path / "first")
    with start_on_a_bare_machine(tmp_path / "second", *flags, "--resume", came_back) as second:
        output += second.stdout.read()
    assert second.returncode == 0, output
    assert re.findall(r"^-- (\w+): done", output, re.MULTILINE) == [*CHECKS, *GROWING]
    assert output.count("horizon, horizon-2: up to image 1") == 1

    out = tmp_path / "second" / "out"
    assert len(list(out.rglob("*"))) <= 8
    with zipfile.ZipFile(out / "results.zip") as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist() if name.endswith((".csv", ".tex"))}
        assert any(name.startswith("cache/kernels/") for name in archive.namelist())
        archive.extractall(tmp_path / "results")
    tables = {name: pd.read_csv(io.StringIO(text)) for name, text in texts.items() if name.endswith(".csv")}
    assert tables["device_parity/parity.csv"].passed.all()
    assert tables["side_by_side/bench.csv"].groupby("task").size().to_dict() == dict.fromkeys(
        ("sample", "gradient", "latency"), 3
    )
    assert tables["profile_step/profile.csv"].gradient.sum() == pytest.approx(1, abs=1e-5)
    for name in ("trajectory/trajectory", "damping/damping", "injection/injection_summary", "auto/evaluate"):
        assert tables[f"{name}.csv"].images.max() == 2
    from_the_pack = [name for name in texts if name.partition("/")[0] in GROWING]
    assert [name for name in from_the_pack if manifest["note"] not in texts[name]] == []
    sections = (out / "tables.md").read_text(encoding="utf-8").partition("## trajectory")[2].split("\n### ")[1:]
    assert len(sections) > len(GROWING)
    assert all(manifest["note"] in section for section in sections)
    assert manifest["note"] in jaxpure.load_run(tmp_path / "results" / "auto" / "run").warnings

    at_once = jaxpure.run("horizon", tmp_path / "at-once", horizons=[2, 4], images=2, **inputs)
    for name, column in (("horizon_margins", "clean_margin"), ("horizon_margins_paired", "difference")):
        np.testing.assert_allclose(tables[f"horizon/{name}.csv"][column], at_once.table(name)[column], atol=1e-3)
