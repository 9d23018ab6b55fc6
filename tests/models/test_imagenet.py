import re

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jaxpure
from jaxpure.checkpoints.loading import locate
from jaxpure.errors import InputError, RunError
from tests.support import error, shared, unavailable

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def torch_logits(model, images):
    with torch.no_grad():
        return model.eval()(torch.tensor((images - MEAN) / STD).permute(0, 3, 1, 2)).logits.numpy()


def in_transformers(key):
    """The name that transformers' own ResNet has for a tensor of timm's."""
    layer, leaf = key.rsplit(".", 1)
    kind = "normalization" if "bn" in layer or layer.endswith("downsample.1") else "convolution"
    if not (block := re.match(r"layer(\d)\.(\d+)\.(\w+)", layer)):
        return f"classifier.1.{leaf}" if layer == "fc" else f"resnet.embedder.embedder.{kind}.{leaf}"
    part = "shortcut" if block[3] == "downsample" else f"layer.{int(block[3][-1]) - 1}"
    return f"resnet.encoder.stages.{int(block[1]) - 1}.layers.{block[2]}.{part}.{kind}.{leaf}"


@pytest.mark.slow
def test_resnet50_matches_timms_weights_in_pytorch(tmp_path):
    try:
        tensors = load_file(locate("imagenet-resnet50")[0])
    except RunError as failure:
        unavailable(f"needs the Hugging Face hub: {failure}")
    peer = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    peer.load_state_dict({in_transformers(key): value for key, value in tensors.items()})
    torch.save(tensors, tmp_path / "resnet50.pth")  # As torchvision ships it.
    stored = np.load(shared("data/imagenet_val_16.npz"))
    images = stored["images"] / np.float32(255)
    ours = jax.jit(lambda f, x: f(x))(jaxpure.load_classifier(tmp_path / "resnet50.pth"), images)
    assert error(ours, torch_logits(peer, images)) < 1e-4
    assert (ours.argmax(-1) == stored["labels"]).sum() == 14


@pytest.mark.slow
@pytest.mark.parametrize("trained_windows", [[0, 0, 0], [3, 3, 2]])
def test_swinv2_matches_transformers(trained_windows, cli, tmp_path):
    """The stages have 16, 4 and 1 windows, so both shifted and unshifted attention take part."""
    config = transformers.Swinv2Config(
        image_size=64,
        embed_dim=8,
        depths=[2, 2, 2],
        num_heads=[1, 2, 4],
        window_size=4,
        pretrained_window_sizes=trained_windows,
        num_labels=7,
    )
    torch.manual_seed(0)
    peer = transformers.Swinv2ForImageClassification(config)
    for name, weight in peer.named_parameters():
        weight.data += torch.randn_like(weight) * (2 if "logit_scale" in name else 0.2)
    peer.save_pretrained(tmp_path / "saved")
    assert cli("convert", tmp_path / "saved", "--out", tmp_path / "model").status == 0
    images = np.random.default_rng(0).random((3, 64, 64, 3), np.float32)
    ours = jax.jit(lambda f, x: f(x))(jaxpure.load_classifier(tmp_path / "model"), images)
    assert error(ours, torch_logits(peer, images)) < 1e-4

    (tmp_path / "saved" / "config.json").unlink()
    with pytest.raises(InputError, match="config.json"):
        jaxpure.load_classifier(tmp_path / "saved")
