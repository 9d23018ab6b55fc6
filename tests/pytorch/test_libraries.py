"""Models of timm, transformers and diffusers: from folders, by hub id, and as modules."""

import json
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jaxpure
from benchmarks.first_call import import_timm
from jaxpure.checkpoints.hub import download, is_hub_id
from jaxpure.inputs.class_names import class_names
from jaxpure.inputs.models import as_classifier, open_source
from tests import support
from tests.pytorch.modules import Of, arrays, errors, shaken


@pytest.fixture(scope="module")
def timm():
    try:
        return import_timm()
    except ImportError:
        support.unavailable("needs timm")


def on_the_hub(name):
    try:
        return download(name)[0]
    except jaxpure.InputError as error:
        support.unavailable(f"needs the Hugging Face hub: {error}")


@pytest.fixture
def folder(tmp_path):
    """A small ViT, whose processor scales to [-1, 1] before it normalises."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    names = {"id2label": {0: "cat, kitten", 1: "dog", 2: "<b>"}, "initializer_range": 0.5}
    peer = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes, **names))
    peer.save_pretrained(tmp_path / "saved")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 8, "rescale_factor": 2 / 255}
    processor |= {"image_mean": [0.9, 1, 0.8], "image_std": [0.5, 0.4, 0.3]}
    (tmp_path / "saved" / "preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path / "saved", peer.eval()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
def test_a_transformers_folder_has_its_processors_normalisation_and_its_names(folder):
    saved, peer = folder
    pixels = (255 * support.images(2)).astype(np.uint8)
    processed = transformers.AutoImageProcessor.from_pretrained(saved)(list(pixels), return_tensors="pt")
    model = open_source(saved)
    np.testing.assert_allclose(as_classifier(model)(pixels), arrays(peer(**processed).logits), atol=1e-5)
    assert (class_names(model), model.image_size) == (("cat", "dog", "<b>"), 8)
    with pytest.raises(jaxpure.InputError, match=r"is a classifier \(transformers\), not a score model"):
        jaxpure.load_score(saved)


def test_a_processor_that_swaps_the_channels_is_followed(folder):
    saved, peer = folder
    swapping = {"image_processor_type": "MobileViTImageProcessor", "size": 8, "crop_size": 8}
    (saved / "preprocessor_config.json").write_text(json.dumps(swapping))
    x = support.images(2)
    expected = peer(torch.tensor(x).permute(0, 3, 1, 2).flip(1)).logits
    np.testing.assert_allclose(jaxpure.load_classifier(saved, in_torch=True)(x), arrays(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "entry"),
    [("config.json", "AutoModelForImageClassification"), ("preprocessor_config.json", "AutoImageProcessor")],
)
def test_a_folders_code_is_never_run(file, entry, folder, tmp_path):
    saved, _ = folder
    (saved / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: pass\n")
    edit(saved / file, auto_map={entry: "own.Own"})
    with pytest.raises(jaxpure.InputError, match="does not run remote code"):
        jaxpure.load_classifier(saved)
    assert not (tmp_path / "ran").exists()


def test_a_model_without_a_head_or_a_normalisation_is_refused(folder, capfd):
    saved, peer = folder
    (saved / "preprocessor_config.json").unlink()
    with pytest.raises(jaxpure.InputError, match="does not have a preprocessor_config.json"):
        jaxpure.load_classifier(saved)
    peer.vit.save_pretrained(saved)
    capfd.readouterr()
    with pytest.raises(jaxpure.InputError, match="is not a trained classifier: .* lacks the weights classifier.bias"):
        jaxpure.load_classifier(saved)
    assert capfd.readouterr().err == ""


def test_a_missing_library_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(jaxpure.InputError, match="install jaxpure's 'transformers' extra"):
        jaxpure.load_classifier(folder[0])


def test_a_hub_id_fetches_settings_and_one_set_of_weights(folder, monkeypatch, tmp_path):
    saved, _ = folder
    for name in ("own.py", "pytorch_model.bin"):
        (saved / name).write_text("")

    def snapshot(repository, revision, allow_patterns):
        (tmp_path / "abc").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in saved.glob(pattern)):
            (tmp_path / "abc" / path.name).write_bytes(path.read_bytes())
        return tmp_path / "abc"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    origin = open_source("someone/small-vit").origin
    assert (origin["repository"], origin["revision"]) == ("someone/small-vit", "abc")
    fetched = {path.name for path in (tmp_path / "abc").iterdir()}
    assert fetched == {"config.json", "preprocessor_config.json", "model.safetensors"}


def test_a_hub_id_in_a_process_that_has_imported_nothing_else(hub_weights):
    program = "from jaxpure.checkpoints.hub import download; print(download('google/ddpm-cifar10-32')[0])"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=support.ROOT)
    assert result.stdout.strip() == str(hub_weights.parent), result.stderr


def test_a_mistyped_path_is_no_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    names = ["timm/resnet18.a1_in1k", "models/absent", "absent/net.PTH", "a/b/c", "./a", "~/a", "resnet"]
    assert list(filter(is_hub_id, names)) == names[:1]


@pytest.mark.slow
def test_a_diffusers_id_is_our_own_port(hub_weights):
    by_id, by_name = open_source("google/ddpm-cifar10-32"), open_source("ddpm-cifar10")
    assert by_id.identity() == by_name.identity()
    assert by_id.origin["repository"] == "google/ddpm-cifar10-32"


@pytest.mark.slow
@pytest.mark.optimised
def test_diffusers_own_unet_as_a_module(hub_weights):
    from diffusers import UNet2DModel

    def score(self, x, s):
        return -self.unet(x, 1000 * s - 1).sample / (-torch.expm1(-0.1 * s - 9.95 * s**2)).sqrt().view(-1, 1, 1, 1)

    unet = UNet2DModel.from_pretrained(hub_weights.parent, low_cpu_mem_usage=False)
    x = np.random.default_rng(0).uniform(-1, 1, (2, 32, 32, 3)).astype(np.float32)
    translated = jaxpure.load_score(Of(score, unet=unet))
    assert support.error(translated(x, 0.1), jax.jit(lambda f: f(x, 0.1))(jaxpure.load_score())) < 5e-5
    assert errors(translated, Of(score, unet=unet), x, 0.1)[1] < 1e-4
    with pytest.raises(jaxpure.InputError, match="predicts the noise"):
        jaxpure.load_score(unet)(x, 0.1)


def published(name, timm):
    """The library's own way from the id to logits, for images in [0, 1]."""
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
        mean, std = (network.pretrained_cfg[key] for key in ("mean", "std"))
    else:
        network = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        mean, std = processor.image_mean, processor.image_std
    mean, std = (torch.tensor(values)[:, None, None] for values in (mean, std))
    return Of(lambda self, x: self.network((x - mean) / std), network=network)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224", "microsoft/swin-tiny-patch4-window7-224"]
)
def test_published_classifiers(name, timm):
    on_the_hub(name)
    stored = np.load(support.shared("data/imagenet_val_16.npz"))
    model, x = open_source(name), stored["images"][:4, :224, :224] / np.float32(255)
    logits = as_classifier(model)
    output, gradient = errors(logits, published(name, timm), x)
    print(f"{name}: logits {output:.1e}, gradient {gradient:.1e}")
    assert output < 1e-4 and gradient < 5e-3
    assert (logits(x).argmax(1) == stored["labels"][:4]).sum() >= 3
    assert (class_names(model)[1], model.image_size) == ("goldfish", 224)


@pytest.mark.slow
def test_purify_names_a_hub_classifiers_classes(timm, cli, tmp_path):
    on_the_hub("timm/resnet18.a1_in1k")
    stored = np.load(support.shared("data/imagenet_val_16.npz"))
    Image.fromarray(stored["images"][0]).save(tmp_path / "a.png")
    arguments = ("--purifier", "none", "--classifier", "timm/resnet18.a1_in1k", "--in-torch", "--resize")
    expected = timm.data.ImageNetInfo().index_to_description(int(stored["labels"][0])).split(",")[0]
    assert expected in cli("purify", tmp_path / "a.png", *arguments, "--out", tmp_path / "out").out


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("convnext_atto", {"depths": (1, 1, 1, 1), "ls_init_value": 1}),
        ("xcit_nano_12_p16_224", {"depth": 2}),
        ("resnext26ts", {}),
        ("mobilenetv3_small_050", {}),
    ],
)
def test_other_kinds_of_architecture(name, options, timm):
    torch.manual_seed(0)
    module, x = shaken(timm.create_model(name, **options)), np.random.default_rng(0).random((2, 64, 64, 3), np.float32)
    output, gradient = errors(jaxpure.load_classifier(module), module, x)
    print(f"{name}: logits {output:.1e}, gradient {gradient:.1e}")
    assert output < 1e-4 and gradient < 5e-3
