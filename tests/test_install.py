"""Which build of JAX is installed. pip is a stand-in that notes what it was asked for."""

import os
import shutil
import subprocess
import sys

import pytest
from jax._src import hardware_utils

from jaxpure.devices import accelerators
from tests.hardware import H100, V100, program, show_gpus, show_pci_device
from tests.support import ROOT


@pytest.mark.parametrize(
    ("gpus", "status", "build"),
    [
        ([H100, H100], 0, "cuda13"),
        (["550.54.15, 9.0"], 0, "cuda12"),
        ([H100, V100], 0, "cuda12"),
        (["580.95.05, [N/A]"], 0, "cuda12"),
        (["No devices were found"], 6, "cpu"),
    ],
)
def test_the_build_for_gpus(gpus, status, build, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, *gpus, status=status)
    assert accelerators.jax_build() == build


def test_every_tpu_that_jax_knows_is_found_and_a_network_card_is_none(tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path)
    for device, build in [*((chip, "tpu") for chip in hardware_utils._TPU_PCI_DEVICE_IDS), ("0x0042", "cpu")]:
        show_pci_device(monkeypatch, tmp_path, hardware_utils._GOOGLE_PCI_VENDOR_ID, device)
        assert accelerators.jax_build() == build


@pytest.fixture
def run(tmp_path):
    """Runs a copy of the script, for its status and the environment and arguments of each call of pip."""
    for name in ("run", "setup.cfg", "setup.py", "jaxpure/devices/accelerators.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / "jaxpure/kernels/cpu", tmp_path / "jaxpure/kernels/cpu")
    for name in ("python", "jaxpure"):
        program(tmp_path / "new" / name, f'echo "$0 $*" >>{tmp_path}/calls')
    program(
        tmp_path / "python", f'if [ "$2" = venv ]; then cp -r {tmp_path}/new "$3/bin"; else {sys.executable} "$@"; fi'
    )

    def call(*arguments, **variables):
        (tmp_path / "calls").write_text("")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAXPURE_")}
        variables = inherited | {"PYTHON": str(tmp_path / "python")} | variables
        result = subprocess.run([tmp_path / "run", *arguments], env=variables, capture_output=True, text=True)
        calls = (tmp_path / "calls").read_text().replace(f"{tmp_path}/", "").splitlines()
        return result, [line.split() for line in calls if " -m pip " in line]

    return call


def test_run_installs_the_machines_build_once_and_keeps_pytorch_apart(run, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, H100)
    result, (install,) = run("demo")
    assert result.returncode == 0, result.stderr
    assert (install[0], install[-1]) == (".venv/bin/python", "jax[cuda13]")
    assert run("demo")[1] == []
    (install,) = run("test")[1]
    assert install[0] == ".venv-test/bin/python"
    assert {"jax[cpu]", "torch==2.13.0"} <= set(install)
    show_gpus(monkeypatch, tmp_path, "No devices were found", status=6)
    assert run("report")[1] == []


def test_the_variable_names_another_build(run, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, H100)
    run("demo")
    uninstall, install = run("demo", JAXPURE_JAX="CUDA12")[1]
    assert {"uninstall", "jax-cuda13-plugin"} <= set(uninstall)
    assert install[-1] == "jax[cuda12]"
    result, calls = run("demo", JAXPURE_JAX="gpu")
    assert (result.returncode, calls) == (2, [])
    assert "not gpu" in result.stderr
