"""Which build of JAX is installed. pip is a stand-in that notes what it was asked for."""

import configparser
import os
import shutil
import subprocess
import sys

import pytest
from jax._src import hardware_utils
from packaging.requirements import Requirement

from jaxpure.devices import accelerators, cuda_packages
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


# LACKS names what a Python is without: ensurepip, its own pip, or a recent version.
PYTHON_OF_ENVIRONMENT = """
case "$2" in
  "import pip") [ -e "$0.pip" ] ;;
  ensurepip) case "$LACKS" in *ensurepip*) exit 1 ;; esac; touch "$0.pip" ;;
  pip) [ -e "$0.pip" ] && echo "$0 $*" >>{folder}/calls ;;
esac"""
PYTHON_OF_SYSTEM = """
case "$2" in
  *version_info*) [ "$LACKS" != version ] ;;
  venv) mkdir -p "$3/bin"; cp {folder}/new/* "$3/bin"; [ "$4" = --without-pip ] || [ ! "$LACKS" ] ;;
  pip) case "$LACKS" in *own*) exit 1 ;; esac; touch "$4.pip" ;;
  *) {real} "$@" ;;
esac"""


@pytest.fixture
def run(tmp_path):
    """Runs a copy of the script, for its status and the environment and arguments of each call of pip."""
    for name in ("run", "setup.cfg", "setup.py", "jaxpure/devices/accelerators.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / "jaxpure/kernels/cpu", tmp_path / "jaxpure/kernels/cpu")
    program(tmp_path / "new/jaxpure", "")
    program(tmp_path / "new/python", PYTHON_OF_ENVIRONMENT.format(folder=tmp_path))
    program(tmp_path / "python", PYTHON_OF_SYSTEM.format(folder=tmp_path, real=sys.executable))

    def call(*arguments, **variables):
        (tmp_path / "calls").write_text("")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAXPURE_")}
        variables = inherited | {"PYTHON": str(tmp_path / "python")} | variables
        result = subprocess.run([tmp_path / "run", *arguments], env=variables, capture_output=True, text=True)
        calls = (tmp_path / "calls").read_text().replace(f"{tmp_path}/", "").splitlines()
        return result, [line.split() for line in calls if "--upgrade pip" not in line]

    return call


def test_run_installs_the_machines_build_once_and_keeps_pytorch_apart(run, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, H100)
    result, (install,) = run("demo")
    assert result.returncode == 0, result.stderr
    assert (install[0], install[-1]) == (".venv/bin/python", "jax[cuda13]")
    assert run("demo")[1] == []
    install, of_lpips = run("test")[1]
    assert install[0] == of_lpips[0] == ".venv-test/bin/python" and "--no-deps" in of_lpips
    assert {"jax[cpu]", "torch==2.13.0"} <= set(install)
    show_gpus(monkeypatch, tmp_path, "No devices were found", status=6)
    assert run("report")[1] == []


def test_the_variable_names_another_build(run, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, H100)
    run("demo")
    uninstall, install = run("demo", JAXPURE_JAX="CUDA12")[1]
    assert {"uninstall", "jax-cuda13-plugin", "nvidia-cudnn-cu13"} <= set(uninstall)
    assert install[-1] == "jax[cuda12]"
    result, calls = run("demo", JAXPURE_JAX="gpu")
    assert (result.returncode, calls) == (2, [])
    assert "not gpu" in result.stderr


def test_without_ensurepip_the_systems_pip_steps_in(run):
    result, (install,) = run("demo", JAXPURE_JAX="cpu", LACKS="ensurepip")
    assert (result.returncode, install[-1]) == (0, "jax[cpu]")


@pytest.mark.parametrize(("lacks", "advice"), [("ensurepip own", "install python3-venv"), ("version", "3.11 or later")])
def test_a_python_that_cannot_make_the_environment_is_named_and_a_later_try_works(lacks, advice, run):
    result, calls = run("demo", JAXPURE_JAX="cpu", LACKS=lacks)
    assert (result.returncode > 0, advice in result.stderr, calls) == (True, True, [])
    result, (install,) = run("demo", JAXPURE_JAX="cpu")
    assert (result.returncode, install[-1]) == (0, "jax[cpu]")


def test_an_environment_of_too_old_a_python_is_made_again_unless_the_user_named_it(run, tmp_path):
    program(tmp_path / ".venv/bin/python", "exit 1")
    result, _ = run("demo", JAXPURE_JAX="cpu", JAXPURE_VENV=str(tmp_path / ".venv"))
    assert (result.returncode, "before 3.11" in result.stderr) == (2, True)
    result, (install,) = run("demo", JAXPURE_JAX="cpu")
    assert (result.returncode, install[-1]) == (0, "jax[cpu]")


def test_only_the_extra_for_cuda_12_holds_pytorch_back():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"].items()
    needs = [(extra, Requirement(line)) for extra, lines in extras for line in lines.strip().splitlines()]
    ranges = {extra: each.specifier for extra, each in needs if each.name == "torch"}
    assert {extra for extra, versions in ranges.items() if "2.99" not in versions} == {"torch-cuda12"}
    assert all("2.10.0" in versions for extra, versions in ranges.items() if extra != "test")
    assert "2.11.0" not in ranges["torch-cuda12"]


@pytest.mark.parametrize(
    ("gpu", "cuda_of_torch", "kept", "removed", "torch"),
    [(V100, 13, 12, 13, "torch<2.11"), (H100, 13, 13, 12, "torch>=2.11"), (H100, 12, 12, 13, "torch<2.11")],
)
def test_two_cudnns_are_named_with_the_commands_that_leave_one(
    gpu, cuda_of_torch, kept, removed, torch, tmp_path, monkeypatch
):
    def install(name, requires=""):
        (folder := tmp_path / name / f"{name.replace('-', '_')}-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n{requires}")
        sys.path.append(str(folder.parent))

    show_gpus(monkeypatch, tmp_path, gpu)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if "-packages" not in each])
    install("torch", f'Requires-Dist: nvidia-cudnn-cu{cuda_of_torch}==9.19; platform_system == "Linux"')
    for name in ("jax", f"nvidia-cudnn-cu{cuda_of_torch}", f"jax-cuda{removed}-plugin"):
        install(name)
    assert cuda_packages.two_cudnns() is None
    install(f"nvidia-cudnn-cu{25 - cuda_of_torch}")
    _, uninstall, again = cuda_packages.two_cudnns().splitlines()
    assert uninstall.endswith(f"uninstall --yes nvidia-cudnn-cu12 nvidia-cudnn-cu13 jax-cuda{removed}-plugin")
    assert again.endswith(f"install 'jax[cuda{kept}]==1' '{torch}'")
