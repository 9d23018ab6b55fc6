"""Data as users save it gives the images and labels that went in, or a message with the cause."""

import numpy as np
import pytest
import torch
from PIL import Image

from jaxpure.data.loading import load_data
from jaxpure.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
LABELS = np.arange(12) % 4
NAMES = ("ant", "bee", "train", "van")
TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)


def assert_whole(data):
    np.testing.assert_allclose(data.floats(), IMAGES / 255, atol=1e-6)
    assert data.floats().max() <= 1
    np.testing.assert_array_equal(data.labels, LABELS)


def class_folders(folder, suffixes=(".png",) * 4, images=IMAGES):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (folder / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / NAMES[label] / f"{index}{suffixes[label]}", lossless=True)
    return folder


def test_links_other_formats_and_litter(tmp_path, caplog):
    folder = class_folders(tmp_path / "data", (".BMP", ".webp", ".tiff", ".ppm"))
    (folder / "bee").rename(tmp_path / "elsewhere")
    (folder / "bee").symlink_to(tmp_path / "elsewhere")
    for name in ("__MACOSX/ant/1.png", ".ipynb_checkpoints/1.png", "ant/Thumbs.db", "ant/notes.txt", "van/film.gif"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("no picture")
    data = load_data(str(folder))
    assert_whole(data)
    assert data.class_names == NAMES
    assert "Skipped 2 files, such as" in caplog.text


@pytest.mark.parametrize("inside", ["", "unpacked"])
@pytest.mark.parametrize("held_out", ["Test", "val"])
def test_a_folder_with_splits(inside, held_out, tmp_path):
    class_folders(tmp_path / inside / held_out)
    class_folders(tmp_path / inside / "train", images=255 - IMAGES)
    assert_whole(load_data(str(tmp_path)))
    np.testing.assert_array_equal(load_data(str(tmp_path), "train").images, 255 - IMAGES)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "aphid").mkdir(), "aphid does not contain any PNG"),
        (lambda folder: (folder / "aphid").symlink_to(folder / "gone"), "aphid is a link to .*gone, which does not"),
        (lambda folder: (folder / "ant" / "up").symlink_to(folder), "up is a link to .*, which contains the link"),
        (lambda folder: Image.new("F", (8, 8)).save(folder / "ant" / "float.tif"), "32-bit pixels"),
    ],
)
def test_a_folder_that_is_unclear(spoil, message, tmp_path):
    spoil(class_folders(tmp_path))
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path))


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": 255 - IMAGES, "y_train": LABELS[::-1], "x_test": IMAGES, "y_test": LABELS[:, None]},
        {"test_images": IMAGES, "test_labels": LABELS},
        {"arr_0": IMAGES, "arr_1": LABELS},
        {"images": IMAGES, "labels": np.eye(4, dtype=bool)[LABELS]},
        {"images": IMAGES / np.float32(255) * np.float32(1.0000002), "labels": np.eye(4)[LABELS]},
    ],
    ids=["Keras", "split first", "unnamed", "one-hot", "a rounding above 1"],
)
def test_npz_files(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    assert_whole(load_data(str(tmp_path / "data.npz")))


@pytest.mark.parametrize(
    "content",
    [TENSORS, {"x": TENSORS[0], "y": TENSORS[1], "note": "mine"}, {"data": IMAGES, "targets": LABELS.tolist()}],
    ids=["a pair", "a dict", "torchvision's names"],
)
def test_torch_files(content, tmp_path):
    torch.save(content, tmp_path / "data.PT")
    assert_whole(load_data(str(tmp_path / "data.PT")))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("y.npy", lambda path: np.save(path, LABELS)),
        ("y.pt", lambda path: torch.save(TENSORS[1], path)),
        ("y.txt", lambda path: np.savetxt(path, LABELS)),
        ("y.csv", lambda path: path.write_bytes("\r\n".join(["Label", *map(str, LABELS), "", ""]).encode("utf-8-sig"))),
    ],
)
def test_labels_in_a_file_of_their_own(name, save, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    save(tmp_path / name)
    assert_whole(load_data(str(tmp_path / "x.npy"), labels=str(tmp_path / name)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5\n" * 12, "integer class numbers"),
        ("inf\n" * 12, "integer class numbers"),
        ("", "does not contain any labels"),
    ],
)
def test_labels_that_are_unclear(text, message, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    (tmp_path / "y.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path / "x.npy"), labels=str(tmp_path / "y.csv"))


def test_selected_classes_keep_their_labels_and_their_noise(tmp_path):
    data = load_data(str(class_folders(tmp_path)), size=8)
    chosen = data.select(4, offset=1, classes=(1, 3))
    assert (list(chosen.ids), list(chosen.labels)) == ([3, 5, 7, 9], [3, 1, 3, 1])
    np.testing.assert_array_equal(chosen.images, IMAGES[chosen.ids])
    with pytest.raises(InputError, match="6 images of those classes"):
        data.select(7, classes=(1, 3))
    with pytest.raises(InputError, match="does not have any image of class 9"):
        data.select(1, classes=(1, 9))
