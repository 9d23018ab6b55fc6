"""One-channel images in the data sets, the networks and the public functions."""

import io
import json

import diffusers
import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jaxpure
from jaxpure.data.loading import load_data
from jaxpure.data.pictures import to_bytes
from jaxpure.errors import InputError
from jaxpure.report.drawing import picture
from tests import support
from tests.grey import stand_ins
from tests.grey.stand_ins import IN_THREE, LABELS, X
from tests.purifiers.test_suite import NAMES, built
from tests.pytorch.modules import arrays
from tests.support import error, golden, nhwc

KEYS = jaxpure.image_keys(0, [0, 1, 2])
NCHW = torch.tensor(X).permute(0, 3, 1, 2)


@pytest.mark.parametrize("saved", [X, X[..., 0], NCHW.numpy()], ids=["NHWC", "NHW", "NCHW"])
def test_each_layout_gives_the_same_images(saved, tmp_path):
    np.savez(tmp_path / "grey.npz", x_test=saved, y_test=LABELS)
    np.testing.assert_array_equal(load_data(str(tmp_path / "grey.npz")).floats(), X)


def test_a_file_laid_out_as_medmnists(tmp_path):
    pixels = to_bytes(X[..., 0])
    np.savez(tmp_path / "scans.npz", train_images=pixels[:1], test_images=pixels, test_labels=LABELS[:, None])
    data = load_data(str(tmp_path / "scans.npz"))
    assert (data.images[..., 0].tolist(), data.labels.tolist()) == (pixels.tolist(), LABELS.tolist())


def test_three_planes_without_labels_are_not_guessed_at(tmp_path):
    np.save(tmp_path / "planes.npy", X[..., 0])
    with pytest.raises(InputError, match="one RGB image or three grey images"):
        load_data(str(tmp_path / "planes.npy"))


def test_a_crop_is_that_of_the_same_image_in_three_channels(tmp_path):
    np.save(tmp_path / "one.npy", X)
    np.save(tmp_path / "three.npy", IN_THREE)
    one, three = (load_data(str(tmp_path / name), size=4).select(2).images for name in ("one.npy", "three.npy"))
    np.testing.assert_array_equal(one, three[..., :1])


@pytest.mark.parametrize("image", [X[0], support.images(1)[0]])
def test_a_stored_image_is_drawn_in_its_shape(image):
    np.testing.assert_array_equal(picture(image.ravel()), image)


def test_a_colour_classifier_repeats_grey_images():
    logits = jax.jit(jaxpure.load_classifier("demo-classifier").__call__)
    np.testing.assert_allclose(logits(X), logits(IN_THREE), atol=1e-5)


def test_a_colour_chain_runs_on_the_repeated_image_and_is_averaged():
    purify = jaxpure.diffusion_purifier(stand_ins.colour_score, 100, stride=20)
    np.testing.assert_allclose(purify(KEYS, X), purify(KEYS, IN_THREE).mean(3, keepdims=True), atol=1e-6)


def test_a_score_for_one_batch_size_takes_grey_images():
    variances = np.array([0.02, 0.05, 0.2], np.float32)

    def purified(variance):
        return jaxpure.diffusion_purifier(support.gaussian_score(variance), 100, stride=20)(KEYS, X)

    np.testing.assert_allclose(purified(variances.reshape(3, 1, 1, 1))[2], purified(variances[2])[2], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_purifier_returns_one_channel_for_one(name):
    """The trained networks are for colour, and the score takes any channels."""
    purify = built(name)
    y = np.asarray(purify(KEYS, X))
    assert y.shape == X.shape
    assert 0 <= y.min() < y.max() <= 1
    if getattr(purify, "channels", None) == 3:
        np.testing.assert_allclose(y, purify(KEYS, IN_THREE).mean(3, keepdims=True), atol=1e-5)


def test_jpeg_is_pillows_on_grey_pictures():
    pixels, theirs = load_data("demo-images").images[:, :27, :27, 1], []
    for each in pixels:
        Image.fromarray(each).save(file := io.BytesIO(), "JPEG", quality=50)
        theirs.append(np.asarray(Image.open(file), float))
    ours = 255 * jaxpure.load_purifier("jpeg")(None, pixels[..., None])[..., 0]
    assert np.abs(ours - np.stack(theirs)).mean() < 0.5 < np.abs(pixels - np.stack(theirs)).mean() / 5


def test_a_one_channel_unet_is_that_of_diffusers(tmp_path):
    torch.manual_seed(0)
    kinds = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "norm_num_groups": 4}
    peer = diffusers.UNet2DModel(8, 1, 1, block_out_channels=(8,), layers_per_block=1, **kinds).eval()
    peer.save_pretrained(tmp_path)
    score, x = jaxpure.load_score(tmp_path), NCHW.clone().requires_grad_()
    theirs = -peer(x, 99).sample / (1 - np.exp(-0.1 * 0.1 - 9.95 * 0.1**2)) ** 0.5
    theirs.backward(NCHW)

    @jax.jit
    def run(score):
        value, pull = jax.vjp(lambda x: score(x, 0.1), X)
        return value, pull(X)[0]

    for ours, expected in zip(run(score), (theirs.detach(), x.grad), strict=True):
        assert error(ours, nhwc(expected.numpy())) < 5e-5
    with pytest.raises(InputError, match="expects images with 1 channel"):
        jaxpure.diffusion_purifier(score, 2)(KEYS, IN_THREE)


def test_a_one_channel_checkpoint_of_a_classifier(tmp_path):
    """Summing the first filters over the channels is the same as repeating the image."""
    tensors = torch.load(golden("tiny_wrn.pt"))
    tensors = tensors.get("state_dict", tensors)
    first = min((key for key in tensors if key.endswith("conv1.weight")), key=len)
    torch.save(tensors | {first: tensors[first].sum(1, keepdim=True)}, tmp_path / "grey.pt")
    grey, colour = (jaxpure.load_classifier(p, mean=[0.4]) for p in (tmp_path / "grey.pt", golden("tiny_wrn.pt")))
    call = jax.jit(lambda logits, x: logits(x))
    assert error(call(grey, X), call(colour, IN_THREE)) < 1e-5
    with pytest.raises(InputError, match="must be a single value for a one-channel classifier"):
        jaxpure.load_classifier(tmp_path / "grey.pt", mean=[0.4, 0.5, 0.6])


def test_a_one_channel_model_of_transformers_has_its_normalisation(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, initializer_range=0.5, **sizes)
    peer = transformers.ViTForImageClassification(config).eval()
    peer.save_pretrained(tmp_path)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_mean": [0.1], "image_std": [0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    ours = jaxpure.load_classifier(tmp_path, in_torch=True)(X)
    np.testing.assert_allclose(ours, arrays(peer((NCHW - 0.1) / 0.3).logits), atol=1e-5)


def attacked(purify, logits, images):
    options = {"attack": "pgd", "iterations": 2, "eot": 1, "draws": 1}
    (only,) = jaxpure.evaluate(purify, logits, images, LABELS, **options).attacked.values()
    return only


@pytest.mark.parametrize("images", [X, IN_THREE], ids=["one", "three"])
def test_the_models_decide_how_many_channels_are_attacked(images):
    np.testing.assert_array_equal(attacked(None, support.logits, images), attacked(None, support.logits, IN_THREE))
    assert attacked(None, support.logits, images).shape == IN_THREE.shape
    assert attacked(None, stand_ins.logits, images).shape == X.shape


def test_a_colour_purifier_goes_before_a_one_channel_classifier():
    def by_hand(keys, x):
        return stand_ins.colour_purifier(keys, x).mean(3, keepdims=True) + 0 * x.reshape(-1, 8, 8, 1)

    ours, expected = (attacked(purify, stand_ins.logits, X) for purify in (stand_ins.colour_purifier, by_hand))
    np.testing.assert_array_equal(ours, expected)
    assert np.abs(ours - X).max() > 1 / 255


@pytest.mark.parametrize("in_torch", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_pytorch_module_gets_the_channels_that_it_takes(channels, in_torch):
    logits = jaxpure.load_classifier(stand_ins.module(channels), in_torch=in_torch)
    assert attacked(None, logits, X).shape[3] == channels


def test_to_torch_takes_one_channel():
    defended = jaxpure.to_torch(None, stand_ins.logits)
    np.testing.assert_allclose(arrays(defended(NCHW)), stand_ins.logits(X), atol=1e-5)
    with pytest.raises(InputError, match=r"needs a batch .* with shape \(batch, channels, height, width\)"):
        defended(torch.tensor(X))
