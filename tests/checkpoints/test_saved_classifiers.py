"""A timm or transformers folder's own configuration decides which model it is."""

import json
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from flax import nnx

import jaxpure
from jaxpure.checkpoints import saved_classifiers
from jaxpure.checkpoints.foreign import key_table
from jaxpure.checkpoints.keys import export
from jaxpure.checkpoints.loading import open_model
from jaxpure.checkpoints.model import Model
from jaxpure.errors import InputError
from jaxpure.inputs.class_names import class_names
from jaxpure.inputs.models import as_classifier, open_source
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.models.bottleneck import BottleneckConfig, BottleneckResNet
from tests.checkpoints.test_diffusers_folders import edit
from tests.pytorch.modules import shaken
from tests.pytorch.test_libraries import timm  # noqa: F401
from tests.support import error, golden

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.25)
OWN = {"mean": MEAN, "std": STD, "input_size": (3, 32, 32)}
X = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def resnet_tensors():
    model = Model(BottleneckResNet(BottleneckConfig((1, 1, 1, 1), width=1, classes=3)))
    model = Model(jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), nnx.clone(model.network)))
    return export(model.network, key_table(model))


@pytest.fixture
def folder(resnet_tensors, tmp_path):
    """A plain ResNet with a normalisation, a size and names of its own, in timm's layout."""
    safetensors.numpy.save_file(resnet_tensors, tmp_path / "model.safetensors")
    config = {"architecture": "resnet50", "num_classes": 3, "label_names": ["a", "b", "c"], "pretrained_cfg": OWN}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("part", ["", "model.safetensors"])
def test_a_plain_resnet_has_its_folders_settings_without_timm(part, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    model = open_source(folder / part)
    assert (model.mean, model.std, model.network.config.image_size) == (MEAN, STD, 32)
    assert (class_names(model), model.assumed) == (("a", "b", "c"), ())
    assert open_source(folder / part, mean=(0.1,)).mean == (0.1, 0.1, 0.1)


def test_timms_older_configuration_and_a_file_of_another_name(folder):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet50", "labels": ["x", "y", "z"], **OWN}))
    model = open_source((folder / "model.safetensors").rename(folder / "best.safetensors"))
    assert (model.mean, class_names(model)) == (MEAN, ("x", "y", "z"))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"architecture": "resnetblur50"}, "timm's resnetblur50"),
        ({"model_args": {"act_layer": "silu"}}, "resnet50 with act_layer = 'silu'"),
        ({"model_args": {"output_stride": 8}}, "resnet50 with output_stride = 8"),
        ({"global_pool": "max"}, "resnet50 with global_pool = 'max'"),
    ],
)
def test_another_model_with_our_keys_is_never_our_port(changes, name, folder, monkeypatch, cli):
    edit(folder / "config.json", **changes)
    monkeypatch.setitem(sys.modules, "timm", None)
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(InputError, match="install jaxpure's 'timm' extra"):
            open_source(path)
    result = cli("convert", folder, "--out", folder / "converted")
    assert (result.status, name in " ".join(result.err.split())) == (2, True)
    with pytest.raises(InputError, match=f"{name}. jaxpure does not have a port"):
        open_source((folder / "model.safetensors").rename(folder / "best.safetensors"))


def test_only_a_librarys_configuration_decides(tmp_path):
    state = torch.load(golden("tiny_wrn.pt"), weights_only=True)["state_dict"]
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "wrn-16-2", "learning_rate": 0.1}))
    assert open_source(tmp_path).architecture == "wideresnet"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoModel": "own.Own"}}))
    with pytest.raises(InputError, match="does not run remote code"):
        open_source(tmp_path)


@pytest.mark.parametrize("state", [{"features.0.weight": torch.ones(2)}, {"layer1.0.conv1.weight": torch.ones(2)}])
def test_an_unknown_classifier_is_told_how_to_give_a_module(state, tmp_path):
    torch.save(state, tmp_path / "net.pth")
    with pytest.raises(InputError, match=r"--classifier my_models\.py:load, where load\(\) returns") as refusal:
        jaxpure.load_classifier(tmp_path / "net.pth")
    assert "\n" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [("resnet50", {}, Model), ("resnetblur50", {}, TorchModel), ("resnet26", {"act_layer": "silu"}, TorchModel)],
)
def test_a_folder_that_timm_saved_gives_timms_logits(name, options, kind, timm, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    options = {"num_classes": 3, "layers": (1, 1, 1, 1), **options}
    module = shaken(timm.create_model(name, pretrained_cfg_overlay=OWN, **options)).eval()
    timm.models._hub.save_for_hf(module, tmp_path, model_args=options, safe_serialization=True)
    x = X / np.float32(255)
    expected = module(torch.tensor((x - np.float32(MEAN)) / np.float32(STD)).permute(0, 3, 1, 2)).detach().numpy()
    for path in (tmp_path, tmp_path / "model.safetensors"):
        model = open_source(path, in_torch=True)
        assert isinstance(model, kind)
        assert error(jax.jit(lambda f: f(x))(as_classifier(model)), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", saved_classifiers._PLAIN_RESNETS)
def test_timms_plain_resnets_differ_from_resnet50_in_depth_alone(name, timm):  # noqa: F811
    with torch.device("meta"):
        own, plain = (timm.create_model(each, layers=(2, 2, 2, 2)) for each in (name, "resnet50"))
    assert repr(own) == repr(plain)


@pytest.fixture
def swin(tmp_path):
    torch.manual_seed(0)
    sizes = {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}
    peer = transformers.Swinv2ForImageClassification(transformers.Swinv2Config(**sizes, initializer_range=0.5))
    peer.save_pretrained(tmp_path)
    return peer.eval()


def save_processor(folder, **settings):
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}, **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return transformers.AutoImageProcessor.from_pretrained(folder)(list(X), return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"image_mean": MEAN, "image_std": STD, "size": 32},
        {"image_mean": MEAN, "image_std": STD, "rescale_factor": 2 / 255},
        {"image_mean": (120, 110, 100), "image_std": (60, 50, 40), "do_rescale": False},
        {"do_normalize": False, "do_resize": False, "size": 224},
    ],
)
def test_a_swinv2_has_its_processors_normalisation(settings, swin, tmp_path):
    assert open_model(tmp_path).assumed == ("mean", "std")
    theirs, model = save_processor(tmp_path, **settings), open_source(tmp_path)
    np.testing.assert_allclose((X / 255 - model.mean) / model.std, theirs.permute(0, 2, 3, 1), atol=1e-5)
    assert model.assumed == ()


def test_a_swinv2_behind_another_processor_is_left_to_transformers(swin, tmp_path):
    save_processor(tmp_path, size=64)
    assert open_source(tmp_path).image_size == 64
    theirs = save_processor(tmp_path, image_processor_type="MobileViTImageProcessor", size=32, crop_size=32)
    logits = jaxpure.load_classifier(tmp_path / "model.safetensors", in_torch=True)
    assert error(logits(X / np.float32(255)), swin(theirs).logits.detach().numpy()) < 1e-5
