import os
import re
import shutil
import subprocess
import sys

import diffusers
import jax
import numpy as np
import pytest
import safetensors.torch
import torch

import jaxpure
from jaxpure.checkpoints import reading
from jaxpure.checkpoints.loading import open_model
from jaxpure.errors import InputError
from tests.support import ROOT, error, golden, nhwc, tiny_score_file


@pytest.fixture
def state():
    return torch.load(tiny_score_file(), weights_only=True)


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: torch.save(
            {"state_dict": {f"module.model.{k}": v for k, v in state.items()}, "epoch": 3}, path
        ),
        lambda state, path: torch.save({k: v.double() for k, v in state.items()}, path),
        lambda state, path: safetensors.torch.save_file(state, path),
    ],
    ids=["wrapped and prefixed", "float64", "safetensors under another suffix"],
)
def test_containers_give_the_same_model(save, state, tmp_path):
    save(state, tmp_path / "modèle 1.PTH")
    assert open_model(tmp_path / "modèle 1.PTH").identity() == open_model(tiny_score_file()).identity()


def test_the_moving_average_is_used():
    assert open_model(golden("tiny_ddpmpp.pth")).digest() == open_model(tiny_score_file()).digest()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update({"all_modules.3.extra": torch.zeros(1)}), "unknown keys all_modules.3.extra"),
        (lambda s: s.pop("all_modules.7.NIN_1.W"), "missing keys all_modules.7.NIN_1.W"),
        (lambda s: s.pop("all_modules.4.Conv_0.weight"), "missing key all_modules.4.Conv_0.weight"),
        (
            lambda s: s.update({"all_modules.3.Conv_1.bias": torch.zeros(9)}),
            r"all_modules.3.Conv_1.bias has shape \(9,\)",
        ),
        (lambda s: s["all_modules.2.bias"].fill_(torch.nan), "all_modules.2.bias contains NaN or infinite values"),
        (lambda s: s.clear(), "does not contain a state dict"),
        (lambda s: s.clear() or s.update(weight=torch.ones(2)), "does not match any supported family"),
    ],
)
def test_a_bad_key_is_named(change, message, state, tmp_path):
    change(state)
    torch.save(state, tmp_path / "bad.pth")
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "bad.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_no_file_can_run_code(zipped, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesFolder()}, tmp_path / "code.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="does not contain a state dict"):
        open_model(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"\n<!DOCTYPE html><html>Quota exceeded</html>", "is a web page"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (lambda: tiny_score_file().read_bytes()[:200_000], "truncated"),
        (lambda: safetensors.torch.save({"a": torch.zeros(99)})[:-9], "truncated"),
        (lambda: b"", "is empty"),
    ],
)
def test_broken_downloads(content, message, tmp_path, cli):
    (tmp_path / "weights.pth").write_bytes(content())
    result = cli("convert", tmp_path / "weights.pth", "--out", tmp_path / "out")
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "out").exists()


def test_the_size_limit_comes_before_loading(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    monkeypatch.setattr("jaxpure.torch_files.reading.unpickle", pytest.fail)
    with pytest.raises(InputError, match="the limit is"):
        open_model(tiny_score_file())


def test_a_model_of_the_wrong_kind():
    with pytest.raises(InputError, match="is a classifier"):
        jaxpure.load_score("demo-classifier")
    with pytest.raises(InputError, match="is a score model"):
        jaxpure.load_classifier(tiny_score_file())


def test_diffusers_folders_old_and_new(tmp_path):
    """The library's own defaults differ from ddpm-cifar10's in everything that shapes cannot tell."""
    torch.manual_seed(0)
    kinds = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    theirs = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **kinds)
    theirs.save_pretrained(tmp_path / "new" / "unet")
    model, x = open_model(tmp_path / "new"), torch.randn(2, 3, 8, 8)
    ours = jax.jit(lambda network, x: network(x, np.float32([7])))(model.network, nhwc(x.numpy()))
    assert error(ours, nhwc(theirs(x, 7).sample.detach().numpy())) < 5e-5

    old_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    old = {re.sub("|".join(old_names), lambda m: old_names[m[0]], k): v for k, v in theirs.state_dict().items()}
    (tmp_path / "old").mkdir()
    torch.save(old, tmp_path / "old" / "diffusion_pytorch_model.bin")
    shutil.copy(tmp_path / "new" / "unet" / "config.json", tmp_path / "old")
    assert open_model(tmp_path / "old").identity() == model.identity()

    diffusers.DDPMScheduler(prediction_type="v_prediction").save_pretrained(tmp_path / "new" / "scheduler")
    assert open_model(tmp_path / "new").identity() == model.identity() | {"schedule": "linear", "prediction": "v"}


@pytest.mark.slow
def test_a_converted_folder_loads_without_torch(cli, tmp_path):
    result = cli("convert", tiny_score_file(), "--out", tmp_path / "model")
    assert result.status == 0
    assert "jaxpure assumes image_size = 32, fir = False" in result.err
    program = (
        "import sys; sys.modules['torch'] = None; import jaxpure; from jaxpure.checkpoints.loading import open_model;"
        "jaxpure.load_score(sys.argv[1]); print(open_model(sys.argv[1]).digest())"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model"], capture_output=True, text=True, cwd=ROOT
    )
    assert loaded.stdout.strip() == open_model(tiny_score_file()).digest(), loaded.stderr
    assert cli("convert", tiny_score_file(), "--out", tmp_path / "model").status == 0
    assert cli("convert", "demo-classifier", "--out", tmp_path / "model").status == 2


def test_normalisation_is_stored_and_can_be_overridden(cli, tmp_path):
    assert (
        cli("convert", "demo-classifier", "--mean", "0.1,0.1,0.3", "--std", "1/2", "--out", tmp_path / "m").status == 0
    )
    logits = jaxpure.load_classifier(tmp_path / "m")
    assert (logits.mean, logits.std) == ((0.1, 0.1, 0.3), (0.5, 0.5, 0.5))
    with pytest.raises(InputError, match="pixel scale"):
        jaxpure.load_classifier(tmp_path / "m", mean=(125, 123, 114))


def test_a_damaged_folder_is_refused(cli, tmp_path):
    cli("convert", "demo-classifier", "--out", tmp_path / "m")
    largest = max(
        (path for path in (tmp_path / "m").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(InputError, match="is damaged"):
        jaxpure.load_classifier(tmp_path / "m")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_safetensors_in_half_precision_are_read_as_pytorch_reads_them(tmp_path, dtype):
    weight = torch.linspace(-3, 3, 12).reshape(3, 4).to(getattr(torch, dtype))
    safetensors.torch.save_file({"weight": weight}, tmp_path / "half.safetensors")
    (state,) = reading.read_state_dicts(tmp_path / "half.safetensors").values()
    np.testing.assert_array_equal(state["weight"], weight.float().numpy(), strict=True)
