"""Folders whose subfolders are not all classes."""

import logging

import numpy as np
import pytest
from PIL import Image

import jaxpure
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.training.batches import training_data
from jaxpure.training.settings import ScoreTraining

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = [3, 1, 1, 3, 2, 3]
WNIDS = ("n01443537", "n02124075", "n04067472", "n09193705")


def save(folder, images=IMAGES):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"val_{index}.png")


def table(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"val_{index}.png,{label}\n" for index, label in enumerate(LABELS)))
    return str(path)


@pytest.fixture
def tiny(tmp_path):
    """Tiny-ImageNet as it unpacks. Its wnids.txt is not sorted, and here no validation picture is of class 0."""
    root = tmp_path / "tiny-imagenet-200"
    save(root / "val" / "images")
    save(root / "test" / "images", 255 - IMAGES)
    for wnid, image in zip(WNIDS, IMAGES, strict=False):
        save(root / "train" / wnid / "images", [image])
        (root / "train" / wnid / f"{wnid}_boxes.txt").write_text("val_0.png\t0\t0\t7\t7\n")
    lines = [f"val_{index}.png\t{WNIDS[label]}\t0\t{index}\t7\t7\n" for index, label in enumerate(LABELS)]
    (root / "val" / "val_annotations.txt").write_text("".join(reversed(lines)))
    (root / "wnids.txt").write_text("\n".join(reversed(WNIDS)))
    (root / "words.txt").write_text("n01443537\tgoldfish, Carassius auratus\n")
    return root


@pytest.mark.parametrize("given", ["..", ".", "val", "val/images"])
def test_tiny_imagenets_validation_pictures_are_numbered_as_its_training_folders(given, tiny, caplog):
    data = load_data(str((tiny / given).resolve()))
    np.testing.assert_array_equal(data.images, IMAGES)
    assert (list(data.labels), data.class_names) == (LABELS, WNIDS)
    train = load_data(str(tiny), "train")
    assert (list(train.labels), train.class_names) == ([0, 1, 2, 3], WNIDS)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_other_parts_of_tiny_imagenet(tiny):
    for given in (f"train/{WNIDS[2]}", f"train/{WNIDS[2]}/images"):
        assert list(load_data(str(tiny / given)).labels) == [2]
    assert load_data(str(tiny / "test")).labels is None
    assert list(load_data(str(tiny), labels=str(tiny / "val" / "val_annotations.txt")).labels) == LABELS
    (tiny / "wnids.txt").write_text("\n".join(WNIDS[:3]))
    with pytest.raises(InputError, match=f"has the class {WNIDS[3]}"):
        load_data(str(tiny))
    (tiny / "wnids.txt").unlink()
    assert list(load_data(str(tiny / "val"), size=4).labels) == LABELS


@pytest.mark.parametrize("inside", ["val/{}/images", "val/images/{}"])
def test_tiny_imagenet_after_its_pictures_were_moved_into_class_folders(inside, tiny):
    for picture in (tiny / "val" / "images").iterdir():
        picture.unlink()
    (tiny / "val" / "images").rmdir()
    for wnid, image in zip(WNIDS, IMAGES, strict=False):
        save(tiny / inside.format(wnid), [image])
    data = load_data(str(tiny))
    np.testing.assert_array_equal(data.images, IMAGES[:4])
    assert (list(data.labels), data.class_names) == ([0, 1, 2, 3], WNIDS)


@pytest.mark.parametrize(
    ("pictures", "beside"),
    [
        ("images", "images.csv"),
        ("Birds", "truth.TXT"),
        ("0", "labels.csv"),
        ("val2017", "annotations/instances.json"),
        ("JPEGImages", "masks"),
    ],
)
def test_a_subfolder_that_is_no_class_needs_labels(pictures, beside, tmp_path):
    root = tmp_path / "set"
    save(root / pictures)
    save(root / beside, 255 - IMAGES) if beside == "masks" else table(root / beside)
    with pytest.raises(InputError, match=f"{pictures} does not look like a class folder.*Give --labels"):
        load_data(str(root))
    data = load_data(str(root), labels=table(tmp_path / "table.csv"))
    np.testing.assert_array_equal(data.images, IMAGES)
    assert (list(data.labels), data.class_names, data.class_folders) == (LABELS, None, None)
    unlabelled = training_data(ScoreTraining(data=str(root), batch=2))
    assert (len(unlabelled), unlabelled.labels) == (6, None)


def test_a_single_subfolder_is_a_class_only_if_its_name_can_be_one(tmp_path):
    for name in ("img_align_celeba", "cat", "3"):
        save(tmp_path / f"only {name}" / name)
        (tmp_path / f"only {name}" / "README.txt").write_text("No labels are in this file.")
    assert load_data(str(tmp_path / "only img_align_celeba")).labels is None
    assert load_data(str(tmp_path / "only cat")).class_folders == {0: "cat"}
    assert jaxpure.load_data(tmp_path / "only cat")[1] is None
    assert list(jaxpure.load_data(tmp_path / "only 3")[1]) == [3] * 6


def test_images_beside_other_pictures_is_no_class_but_masks_may_be(tmp_path):
    for name in ("depths/images", "depths/depth", "faces/masks", "faces/no_masks"):
        save(tmp_path / name)
    with pytest.raises(InputError, match="images does not look like a class folder, but depth beside it also contains"):
        load_data(str(tmp_path / "depths"))
    assert load_data(str(tmp_path / "faces")).class_names == ("masks", "no_masks")


def test_class_folders_below_images_beside_other_files(tmp_path):
    for name in ("images/ant", "images/bee", "segmentations/ant"):
        save(tmp_path / name, IMAGES[:1])
    table(tmp_path / "parts" / "parts.txt")
    data = load_data(str(tmp_path))
    assert (data.class_names, list(data.files)) == (("ant", "bee"), ["ant/val_0.png", "bee/val_0.png"])


def test_class_folders_that_are_numbered_from_one(tmp_path):
    for name in ("1", "2", "10"):
        save(tmp_path / name, IMAGES[:1])
    data = load_data(str(tmp_path), size=4, first_label=1)
    assert (list(data.labels), data.class_folders) == ([0, 1, 9], {0: "1", 1: "2", 9: "10"})
