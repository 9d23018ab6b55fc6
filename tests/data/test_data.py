import concurrent.futures
import io
import os
import pickle
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from jaxpure.data import dataset, limits, pictures
from jaxpure.data.loading import load_data
from jaxpure.data.pictures import read_picture
from jaxpure.errors import InputError
from jaxpure.storage.files import sha256

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)
LABELS = np.arange(24) % 10


def write_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def cifar_archive(path, binary):
    def batch(rows):
        pixels = IMAGES[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        if binary:
            return np.column_stack([LABELS[rows].astype(np.uint8), pixels]).tobytes()
        return pickle.dumps({b"data": pixels, b"labels": LABELS[rows].tolist()}, protocol=2)

    rows = {"data_batch_2": slice(5, 10), "test_batch": slice(10, 24), "data_batch_1": slice(0, 5)}
    folder, suffix = ("cifar-10-batches-bin", ".bin") if binary else ("cifar-10-batches-py", "")
    write_archive(path, {f"{folder}/{name}{suffix}": batch(part) for name, part in rows.items()})
    return path


def assert_holds(data, rows):
    np.testing.assert_array_equal(data.images, IMAGES[rows])
    np.testing.assert_array_equal(data.labels, LABELS[rows])


@pytest.mark.parametrize("binary", [True, False])
def test_official_archives_packed_and_unpacked(binary, tmp_path):
    path = cifar_archive(tmp_path / "cifar.tar.gz", binary)
    assert_holds(load_data(str(path), "train"), slice(0, 10))
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    assert_holds(load_data(str(tmp_path / "unpacked")), slice(10, 24))
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(InputError, match="truncated"):
        load_data(str(path))


def test_tfds_keeps_the_official_order_without_tensorflow(server, tmp_path, monkeypatch):
    from jaxpure.data import tfds

    path = cifar_archive(server.folder / "cifar-10-binary.tar.gz", binary=True)
    monkeypatch.setitem(tfds.ARCHIVES, "cifar10", (f"{server.url}/{path.name}", sha256(path)))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    assert_holds(load_data("cifar10"), slice(10, 24))
    monkeypatch.setattr(tfds, "fetch", pytest.fail)
    assert_holds(load_data("CIFAR10", "train"), slice(0, 10))
    assert list((tmp_path / "tfds").rglob("dataset_info.json"))
    assert "tensorflow" not in sys.modules


def test_of_hosts_that_start_together_one_prepares_the_data(server, tmp_path, monkeypatch):
    from jaxpure.data import tfds

    path, prepared = cifar_archive(server.folder / "cifar-10-binary.tar.gz", binary=True), []
    monkeypatch.setitem(tfds.ARCHIVES, "cifar10", (f"{server.url}/{path.name}", sha256(path)))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    prepare = tfds.tfds.core.DatasetBuilder.download_and_prepare
    monkeypatch.setattr(
        tfds.tfds.core.DatasetBuilder,
        "download_and_prepare",
        lambda builder, **options: prepared.append(builder) or prepare(builder, **options),
    )
    with concurrent.futures.ThreadPoolExecutor() as hosts:
        for data in hosts.map(load_data, ["cifar10"] * 3):
            assert_holds(data, slice(10, 24))
    assert len(prepared) == 1


def test_an_archive_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_archive(tmp_path / "cifar.tgz", {"test_batch": pickle.dumps(MakesFolder())})
    with pytest.raises(InputError, match="would run code"):
        load_data(str(tmp_path / "cifar.tgz"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"Images": IMAGES.transpose(0, 3, 1, 2), "Labels": LABELS[:, None]},
        {"x": IMAGES / 255, "y": LABELS.astype(float)},
    ],
)
def test_ordinary_arrays(arrays, tmp_path):
    np.savez(tmp_path / "my données.npz", **arrays)
    data = load_data(str(tmp_path / "my données.npz"))
    np.testing.assert_allclose(data.floats(), IMAGES / 255, atol=1e-7)
    np.testing.assert_array_equal(data.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES.astype(float)}, "from 0 to 255, but pixels that are floats"),
        ({"images": IMAGES / 127.5 - 1}, "from -1 to 1, but pixels that are floats"),
        ({"images": IMAGES * np.nan}, "from nan .* pixels that are floats"),
        ({"images": IMAGES[:0]}, "does not contain any images"),
        ({"images": IMAGES[..., :2]}, "not a batch of RGB or grey"),
        ({"images": IMAGES, "labels": LABELS[:3]}, "24 images but 3 labels"),
        ({"images": IMAGES, "labels": LABELS - 1}, "integer class numbers"),
        ({"pictures": IMAGES}, "Its arrays are: pictures"),
        ({"images": np.array([None])}, "plain arrays"),
    ],
)
def test_bad_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path / "data.npz"))


def test_limits_come_before_loading(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "data.npz", images=0 * IMAGES)
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    monkeypatch.setattr(np, "load", pytest.fail)
    for path in (tmp_path / "data.npz", cifar_archive(tmp_path / "cifar.tgz", binary=True), tmp_path):
        with pytest.raises(InputError, match="limit"):
            load_data(str(path))


def test_selection_follows_diffpures_subset():
    data = dataset.Dataset.from_arrays("data", IMAGES, LABELS)
    assert list(data.select(3, offset=4).ids) == [4, 5, 6]
    assert_holds(data.select(7, subset_seed=3), np.random.RandomState(3).choice(24, 7, replace=False))
    with pytest.raises(InputError, match="has 24 images"):
        data.select(25)


def test_folders_of_classes(tmp_path):
    for index, name in enumerate(["ant/2.png", "Bee/1.PNG", "ant/10.png", "ant/.thumbnail.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(IMAGES[index]).save(tmp_path / name)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    data = load_data(str(tmp_path))
    np.testing.assert_array_equal(data.images, IMAGES[:3])
    assert list(data.labels) == [0, 1, 0]


def test_picture_modes(tmp_path):
    grey, path = IMAGES[0, ..., 0], tmp_path / "picture.png"
    palette = Image.fromarray(IMAGES[0]).quantize(16)
    clear = np.dstack([IMAGES[0], np.where(grey > 127, 255, 0).astype(np.uint8)])
    for picture, expected in (
        (Image.fromarray(grey), np.dstack([grey] * 3)),
        (Image.fromarray(grey.astype(np.uint16) * 257), np.dstack([grey] * 3)),
        (palette, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        (Image.fromarray(clear), np.where(clear[..., 3:] > 0, IMAGES[0], 255)),
    ):
        picture.save(path)
        np.testing.assert_array_equal(read_picture(path), expected)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(IMAGES[0, :16]).save(tmp_path / "turned.JPG", exif=exif)
    Image.fromarray(IMAGES[0, :16]).save(tmp_path / "plain.jpg")
    np.testing.assert_array_equal(
        read_picture(tmp_path / "turned.JPG"), np.rot90(read_picture(tmp_path / "plain.jpg"), -1)
    )


@pytest.mark.parametrize("binary", [True, False])
def test_cifar100_has_its_fine_labels(binary, server, monkeypatch):
    from jaxpure.data import tfds

    pixels, coarse = IMAGES.transpose(0, 3, 1, 2).reshape(-1, 3072), np.full(24, 19)
    if binary:
        content = np.column_stack([coarse, LABELS, pixels]).astype(np.uint8).tobytes()
    else:
        content = pickle.dumps({b"data": pixels, b"coarse_labels": coarse, b"fine_labels": LABELS}, protocol=2)
    path = server.folder / "cifar-100.tar.gz"
    write_archive(path, {f"cifar-100/{split}{'.bin' * binary}": content for split in ("train", "test")})
    monkeypatch.setitem(tfds.ARCHIVES, "cifar100", (f"{server.url}/{path.name}", sha256(path)))
    assert_holds(load_data("CIFAR-100" if binary else str(path)), slice(None))


def jpeg(pixels, mode="RGB"):
    Image.fromarray(pixels).convert(mode).save(encoded := io.BytesIO(), "JPEG", quality=95)
    return encoded.getvalue()


def test_imagenet_keeps_the_official_order_and_labels(tmp_path, monkeypatch):
    from jaxpure.data import tfds

    synsets = tfds._synsets
    monkeypatch.setattr(tfds, "_synsets", lambda name: synsets(name)[: 16 if "validation" in name else None])
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    archive = tmp_path / "downloads" / "manual" / "ILSVRC2012_img_val.tar"
    with pytest.raises(InputError, match=f"save it as {archive}"):
        load_data("imagenet")
    archive.parent.mkdir(parents=True, exist_ok=True)
    flat = {n: jpeg(np.full((20, 30 + n, 3), 10 * n, np.uint8), ("RGB", "L", "CMYK")[n % 3]) for n in range(16, 0, -1)}
    members = {f"ILSVRC2012_val_{n:08d}.JPEG": content for n, content in flat.items()}
    write_archive(archive, dict(list(members.items())[:9]))
    with pytest.raises(InputError, match="truncated"):
        load_data("imagenet")
    write_archive(archive, members)
    data = load_data("imagenet").select(16)
    assert data.images.shape == (16, 224, 224, 3)
    np.testing.assert_allclose(data.images.mean((1, 2, 3)), 10 * np.arange(1, 17), atol=1)
    assert list(data.labels[:10]) == [65, 970, 230, 809, 516, 57, 334, 415, 674, 332]  # As in Caffe's val.txt.
    assert list(load_data("imagenet").select(16, by_class=True).labels) == sorted(data.labels)


def test_cropping_is_torchs_resize_then_centre(tmp_path):
    import torch

    pixels = np.asarray(Image.fromarray(IMAGES[0]).resize((500, 375), Image.Resampling.BICUBIC))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("never read")
    scaled = torch.nn.functional.interpolate(
        torch.tensor(pixels).permute(2, 0, 1)[None].float(), (256, 341), mode="bilinear", antialias=True
    )
    cropped = load_data(str(tmp_path), size=224).select(1).images[0]
    np.testing.assert_allclose(cropped, scaled[0, :, 16:240, 58:282].permute(1, 2, 0), atol=1.01)
    with pytest.raises(InputError, match="limit is 4096x4096"):
        load_data(str(tmp_path), size=5000)
