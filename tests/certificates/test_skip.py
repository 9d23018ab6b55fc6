import numpy as np
import pytest
from PIL import Image

import jaxpure
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.data.dataset import Dataset
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from tests import support


def selected(total, **flags):
    source = Dataset.from_arrays("blank", np.zeros((total, 1, 1, 3), np.uint8), np.arange(total) % 3)
    return list(CertificateSettings(**flags).select_images(source).ids)


@pytest.mark.parametrize(
    ("total", "flags", "expected"),
    [
        (10_000, {}, range(0, 10_000, 20)),
        (50_000, {}, range(0, 50_000, 100)),
        (1_400, {}, range(0, 1_000, 2)),
        (30, {}, range(30)),
        (10_000, {"images": 3}, [0, 20, 40]),
        (10_000, {"images": 502}, [*range(0, 10_000, 20), 1, 21]),
        (10_000, {"skip": 7}, range(0, 10_000, 7)),
        (10_000, {"skip": 1, "images": 500}, range(500)),
        (10_000, {"skip": 100, "offset": 98}, [9_800, 9_900]),
        (10_000, {"skip": 100, "classes": 0}, range(0, 10_000, 300)),
        (5, {"skip": 100}, [0]),
        (10_000, {"subset_seed": 2}, np.random.RandomState(2).choice(10_000, 500, replace=False)),
    ],
)
def test_every_kth_image_is_taken(total, flags, expected):
    assert selected(total, **flags) == list(expected)


def test_what_cannot_be_selected_is_refused():
    with pytest.raises(InputError, match="--skip and --subset-seed"):
        selected(100, skip=5, subset_seed=0)
    with pytest.raises(InputError, match="has 100 images, which is too few to select 101"):
        selected(100, skip=5, images=101)
    with pytest.raises(InputError, match="offset 20"):
        selected(100, skip=5, offset=20)


def test_picture_files_are_indexed_by_class_and_then_by_name_and_the_classes_take_turns(tmp_path):
    files = [f"n0{label}/val_{number}.png" for label in range(3) for number in (10, 11, 2, 3)]
    for shade, file in enumerate(files):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (shade,) * 3).save(tmp_path / file)
    source = load_data(str(tmp_path))
    assert sorted(CertificateSettings(skip=3).select_images(source).images[:, 0, 0, 0]) == [0, 3, 6, 9]
    assert sorted(CertificateSettings(skip=2, images=3).select_images(source).labels) == [0, 1, 2]


def test_a_folder_stores_its_skip_and_extends_under_it(tmp_path):
    data = np.full((1_500, 2, 2, 3), 128, np.uint8), np.arange(1_500) % 3
    settings = {"classifier": support.logits, "purifier": None, "data": data, "sigmas": 0.25, "samples": 20}

    def certified(out, **flags):
        return list(jaxpure.run("certify", tmp_path / out, **settings, **flags).table("certify_images").image)

    assert certified("default", images=2) == [0, 3]
    (tmp_path / "default" / "run.json").unlink()
    (tmp_path / "default" / ".run.json").unlink()
    assert certified("default", images=4, adopt=True) == [0, 3, 6, 9]
    with pytest.raises(InputError, match="skip was 3 and is now 5"):
        certified("default", skip=5)
    assert certified("given", skip=750) == [0, 750]
