"""--crop prepares pictures as the classifier's own library does."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

import jaxpure
from jaxpure.checkpoints.published_crops import processor_cropping, timm_cropping
from jaxpure.data.cropping import Cropping
from jaxpure.inputs.opening import open_inputs
from tests.inputs.test_class_orders import Settings
from tests.pytorch.test_libraries import folder, on_the_hub, timm  # noqa: F401

PICTURE = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).resize((83, 50)))


def assert_same_pixels(ours, theirs):
    """Scaling only the kept part can round a pixel the other way."""
    assert np.abs(ours.astype(int) - np.moveaxis(np.asarray(theirs), 0, 2)).max() <= 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 16}),
        ("DeiT", {"size": 21, "crop_size": 16}),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": 16}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("PoolFormer", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        ("Levit", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        ("ViT", {"size": 16, "resample": Image.Resampling.NEAREST}),
    ],
)
def test_the_crop_is_that_of_transformers(name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    theirs = processor(Image.fromarray(PICTURE), do_rescale=False, do_normalize=False)
    cropping = Cropping(**processor_cropping(processor.to_dict()))
    assert_same_pixels(cropping(PICTURE, cropping.size), theirs["pixel_values"][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved", [{}, {"crop_pct": 0.95}, {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}]
)
def test_the_crop_is_that_of_timm(saved, timm):  # noqa: F811
    saved = {"input_size": (3, 24, 24), **saved}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(saved), normalize=False)
    assert_same_pixels(Cropping(**timm_cropping(saved))(PICTURE, 24), transform(Image.fromarray(PICTURE)))


def test_a_crop_that_pads_is_refused():
    with pytest.raises(jaxpure.InputError, match="border"):
        Cropping(**timm_cropping({"crop_mode": "border"}))(PICTURE, 24)


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "data" / "1").mkdir(parents=True)
    Image.fromarray(PICTURE).save(tmp_path / "data" / "1" / "a.png")
    return str(tmp_path / "data")


def test_a_run_takes_the_classifiers_crop_unless_it_began_with_the_usual_one(folder, pictures):  # noqa: F811
    settings = Settings(classifier=str(folder[0]), data=pictures, crop=8, in_torch=True)
    squashed = np.asarray(Image.fromarray(PICTURE).resize((8, 8), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(open_inputs(settings, ["classifier"]).data.images[0], squashed)

    usual = open_inputs(settings, [])
    stored = {"settings": {}, "inputs": {"classifier": {}, "data": {"sha256": usual.source.digest()}}}
    resumed = open_inputs(settings, ["classifier"], stored=stored)
    np.testing.assert_array_equal(resumed.data.images, usual.data.images)
    assert (usual.data.images[0] != squashed).any() and "continues to use it" in resumed.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["imagenet-resnet50", "timm/resnet50.a1_in1k", "converted"])
def test_our_port_of_a_hub_classifier_takes_its_crop(name, timm, pictures, cli, tmp_path):  # noqa: F811
    saved = json.loads((on_the_hub("timm/resnet50.a1_in1k") / "config.json").read_text())["pretrained_cfg"]
    if name == "converted":
        assert cli("convert", "imagenet-resnet50", "--out", name := str(tmp_path / "model")).status == 0
    transform = timm.data.create_transform(**timm.data.resolve_data_config(saved), normalize=False)
    inputs = open_inputs(Settings(classifier=name, data=pictures, crop=224, in_torch=True), ["classifier"])
    assert_same_pixels(inputs.data.images[0], transform(Image.fromarray(PICTURE)))
