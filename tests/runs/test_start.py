"""What a command says and sets before it computes."""

import json
import os
import shutil

import jax
import jax.extend
import numpy as np
import pytest

import jaxpure
from jaxpure.devices.start import DETERMINISTIC_FLAGS, open_devices
from tests.hardware import H100, show_gpus
from tests.processes import Command
from tests.runs.jobs import assert_same, command, finished
from tests.support import ROOT, flags, tiny_score_file

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class Platforms(str):
    """As JAX_PLATFORMS, which JAX has read before a test's process forks."""

    def __call__(self):
        jax.config.update("jax_platforms", str(self))


@pytest.mark.parametrize(("platforms", "warns"), [("cuda,cpu", True), ("cpu", False)])
def test_a_gpu_that_jax_does_not_see_is_named_first(platforms, warns, cli, toy, tmp_path, monkeypatch):
    show_gpus(monkeypatch, tmp_path, H100)
    jax.devices()
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": platforms})
    result = cli("horizon", *flags(toy | {"data": "absent.npz"}))
    assert result.err.startswith("JAX sees no accelerator") == warns
    assert (f"pip install 'jax[cuda13]=={jax.__version__}'" in result.err) == warns


@pytest.mark.parametrize(("platform", "cause"), [("cuda", "cuda"), ("tpu", "Unable to initialize backend 'tpu'")])
def test_an_absent_platform_is_named(platform, cause, tmp_path):
    job = ["convert", tiny_score_file(), "--out", tmp_path / "out"]
    result = Command(*job, environment={"CUDA_VISIBLE_DEVICES": ""}, prepare=[Platforms(platform)]).end()
    assert result.status == 1
    # JAX's CUDA plugin, if it is installed, logs a traceback of its own before.
    assert cause in f"\n{result.output}".partition("\nError: JAX")[2]
    assert "in open_devices" not in result.output


@pytest.mark.slow
def test_the_benchmark_never_times_the_cpu_in_place_of_an_absent_gpu(cli, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("bench", "--score", tiny_score_file(), "--tasks", "latency")
    assert (result.status, result.out) == (1, "")
    assert "cuda" in result.err


def only_a_plugin():
    """As JAX_PLATFORMS=cuda does. CUDA's plugin reads the variable for its memory when it starts."""
    from jax._src import xla_bridge

    def client():
        print("preallocates", os.environ.get(PREALLOCATE, "true"), flush=True)
        return xla_bridge.make_cpu_client()

    os.environ.pop(PREALLOCATE, None)
    xla_bridge.register_backend_factory("plugin", client)
    Platforms("plugin")()
    jax.default_backend = lambda: xla_bridge.backends() and "plugin"


def beside_a_plugin():
    only_a_plugin()
    open_devices()
    print("back ends", *jax.extend.backend.backends(), "of", jax.config.jax_platforms, flush=True)


def test_callbacks_get_the_cpu_beside_the_platform_that_was_asked_for():
    assert "back ends plugin cpu of plugin\n" in Command("--help", prepare=[beside_a_plugin]).succeed()


@pytest.mark.parametrize(("flag", "preallocates"), [(["--in-torch"], "false"), ([], "true")])
def test_in_torch_leaves_memory_for_pytorch(flag, preallocates, toy, tmp_path):
    job = flags(toy | {"data": "absent.npz", "out": tmp_path / "out"})
    assert f"preallocates {preallocates}" in Command("horizon", *job, *flag, prepare=[only_a_plugin]).end().output


def classify_in_torch():
    import torch

    logits = jaxpure.load_classifier(torch.nn.Flatten(), in_torch=True)
    print("logits", logits(np.zeros((1, 2, 2, 3), np.float32)).shape, flush=True)


def classify_too_late():
    jax.devices()
    with pytest.raises(jaxpure.InputError, match="Set JAX_PLATFORMS=plugin,cpu"):
        classify_in_torch()


@pytest.mark.slow
def test_loading_a_module_in_torch_prepares_jax_or_says_that_it_is_too_late():
    output = Command("--help", prepare=[only_a_plugin, classify_in_torch]).succeed()
    assert "preallocates false\nlogits (1, 12)" in output
    Command("--help", prepare=[only_a_plugin, classify_too_late]).succeed()


def images_on_the_second_device():
    import torch

    from jaxpure.pytorch import defended

    first, second = jax.devices()
    defended.to_jax = lambda tensor: jax.device_put(tensor.detach().numpy(), second)
    tripled = jax.tree_util.Partial(lambda factor, keys, x: factor * x, jax.device_put(np.float32(3), first))
    module, x = jaxpure.to_torch(tripled), torch.ones(1, 3, 2, 2, requires_grad=True)
    print(module(x.detach()).mean().item(), torch.autograd.grad(module(x).sum(), x)[0].mean().item(), flush=True)


@pytest.mark.slow
def test_the_weights_of_to_torch_follow_its_images_to_another_device():
    assert "3.0 3.0" in Command("--help", devices=2, prepare=[images_on_the_second_device]).succeed()


def tell_flags_when_jax_starts():
    backend = jax.default_backend
    jax.default_backend = lambda: print("flags", os.environ.get("XLA_FLAGS"), flush=True) or backend()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "record"), [("attack", "run.json"), ("training", "training.json")])
def test_deterministic_reaches_xla_and_is_recorded(kind, record, toy, reference, tmp_path):
    """XLA aborts on a flag that it does not know."""
    job = [*command(kind, toy, tmp_path), "--out", tmp_path / "out"]
    output = Command(*job, "--deterministic", prepare=[tell_flags_when_jax_starts]).succeed()
    assert DETERMINISTIC_FLAGS in next(line for line in output.splitlines() if line.startswith("flags"))
    stored = json.loads((tmp_path / "out" / record).read_text())
    assert stored.get("settings", stored)["deterministic"] is True
    assert_same(tmp_path / "out", reference(kind), exactly=True)
    shutil.rmtree(finished(tmp_path / "out")[-1])
    refused = Command(*job).end()
    assert refused.status == 2
    assert "deterministic was True and is now False" in refused.output


def test_a_released_folder_was_not_deterministic(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", DETERMINISTIC_FLAGS)
    monkeypatch.setattr(jax.config, "update", lambda *option: None)
    formats = ROOT / "tests/formats"
    out = shutil.copytree(formats / "run-1", tmp_path / "run")
    result = cli("run", formats / "run-1.toml", "--data", formats / "images.npz", "--deterministic", "--out", out)
    assert result.status == 2
    assert "deterministic was False and is now True" in result.err
