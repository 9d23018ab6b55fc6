"""The hub's parquet files, SVHN's MATLAB files and MNIST's IDX files."""

import gzip
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image

from jaxpure.data import idx, limits, parquet
from jaxpure.data.cropping import Cropping
from jaxpure.data.loading import load_data
from jaxpure.errors import InputError
from jaxpure.storage.files import sha256

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
GREY = IMAGES[:, :28, :28, :1]
LABELS = np.arange(12) * 7 % 10
NAMES = tuple("zyxwvutsrq")


def assert_holds(data, images=IMAGES, labels=LABELS):
    np.testing.assert_array_equal(data.images, images)
    np.testing.assert_array_equal(data.labels, labels)


def png(image):
    Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_parquet(path, images=IMAGES, names=None, paths=None, **columns):
    """Write a file as the `datasets` library does. `names` has the class names of some columns."""
    paths = paths or [None] * len(images)
    encoded = [{"bytes": png(image), "path": name} for image, name in zip(images, paths, strict=True)]
    table = pa.table({"img": pa.array(encoded, pa.struct({"bytes": pa.binary(), "path": pa.string()})), **columns})
    features = {column: {"names": own, "_type": "ClassLabel"} for column, own in (names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": {"img": {"_type": "Image"}, **features}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=5)
    return str(path)


def test_a_parquet_file_keeps_its_own_order_of_classes(tmp_path):
    data = load_data(write_parquet(tmp_path / "a.parquet", names={"label": NAMES}, label=LABELS, width=[32] * 12))
    assert_holds(data)
    assert (data.class_names, data.files) == (NAMES, None)


def test_a_parquet_file_without_the_hubs_metadata(tmp_path):
    table = pa.table({"jpg": list(map(png, IMAGES)), "class": np.array(sorted(NAMES))[LABELS]})
    pq.write_table(table, tmp_path / "a.PARQUET")
    data = load_data(str(tmp_path / "a.PARQUET"))
    assert_holds(data)
    assert data.class_names == tuple(sorted(NAMES))


def test_the_label_column_of_a_parquet_file(tmp_path):
    names = {"fine_label": NAMES, "coarse_label": ("even", "odd")}
    path = write_parquet(tmp_path / "cifar100.parquet", names=names, fine_label=LABELS, coarse_label=LABELS % 2)
    assert_holds(load_data(path))
    coarse = load_data(path, label_column="coarse_label")
    assert (list(coarse.labels), coarse.class_names) == (list(LABELS % 2), ("even", "odd"))
    names = {"artist": ("none", *NAMES), "genre": NAMES}
    path = write_parquet(tmp_path / "art.parquet", names=names, artist=LABELS + 1, genre=LABELS[::-1])
    with pytest.raises(InputError, match="artist, genre. Choose one with --label-column"):
        load_data(path)
    data = load_data(path, label_column="2", first_label=1)
    assert (list(data.labels), data.class_names) == (list(LABELS), NAMES)


def test_a_folder_of_shards_gives_the_labelled_split(tmp_path, caplog):
    for number, rows in enumerate((slice(7), slice(7, 12))):
        write_parquet(tmp_path / f"data/validation-0000{number}-of-00002.parquet", IMAGES[rows], label=LABELS[rows])
    withheld = write_parquet(tmp_path / "data/test-00000-of-00001.parquet", 255 - IMAGES, label=[-1] * 12)
    write_parquet(tmp_path / "data/train-00000-of-00003-0a1b2c.parquet", IMAGES[::-1], label=LABELS[::-1])
    (tmp_path / "README.md").write_text("A data set.")
    assert_holds(load_data(str(tmp_path)))
    assert_holds(load_data(str(tmp_path / "data/validation-*.parquet")))
    assert load_data(withheld).labels is None
    assert "shards" not in caplog.text
    assert_holds(load_data(str(tmp_path), "train"), IMAGES[::-1], LABELS[::-1])
    assert "contains 1 of the 3 shards" in caplog.text


def test_pictures_of_mixed_sizes_are_cropped_and_only_the_selected_are_decoded(tmp_path, monkeypatch):
    images = [image[: 20 + index] for index, image in enumerate(IMAGES)]
    paths = [f"p{index}.png" for index in range(12)]
    path = write_parquet(tmp_path / "a.parquet", images, {"label": NAMES}, paths, label=LABELS)
    with pytest.raises(InputError, match="Row 1 of .* is 32x21 but Row 0 of .* is 32x20.*--crop"):
        load_data(path)
    decoded, read = [], parquet.read_picture
    monkeypatch.setattr(parquet, "read_picture", lambda file: decoded.append(file) or read(file))
    data = load_data(path, size=16)[np.array([11, 4, 5])]
    assert_holds(data, [Cropping()(images[row], 16) for row in (11, 4, 5)], LABELS[[11, 4, 5]])
    assert (len(decoded), data.class_names, list(data.files)) == (3, NAMES, ["p11.png", "p4.png", "p5.png"])


def test_a_table_labels_the_rows_of_a_parquet_file_by_their_names(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", paths=[f"p{index}.png" for index in range(12)], label=[-1] * 12)
    (tmp_path / "y.txt").write_text("".join(f"p{index}.png {LABELS[index]}\n" for index in range(11, -1, -1)))
    assert_holds(load_data(path, labels=str(tmp_path / "y.txt")))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": {"label": [-1, *LABELS[1:]]}}, "1 of the 12 images of .* do not have a label"),
        ({"a.parquet": {"label": [None, *LABELS[1:]]}}, "1 of the 12 images of .* do not have a label"),
        ({"a.parquet": {"label": LABELS, "names": {"label": NAMES[:5]}}}, "names only 5 classes"),
        ({"digits/test-0.parquet": {}, "numbers/test-0.parquet": {}}, r"several sets .*digits/test-\*.parquet"),
        ({"train-00000-of-00001.parquet": {}}, r"not have a parquet file for the test split.*train-\*.parquet"),
        ({"0.parquet": {"label": LABELS}, "1.parquet": {"kind": LABELS}}, "1.parquet has different columns"),
    ],
)
def test_unclear_parquet_files(files, message, tmp_path):
    for name, columns in files.items():
        write_parquet(tmp_path / name, **columns)
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path))


def write_svhn(path, labels=None, **options):
    labels = np.where(LABELS == 0, 10, LABELS) if labels is None else labels
    scipy.io.savemat(path, {"X": IMAGES.transpose(1, 2, 3, 0), "y": labels[:, None].astype(np.uint8)}, **options)
    return str(path)


def test_svhn_labels_the_digit_zero_as_ten(tmp_path):
    assert_holds(load_data(write_svhn(tmp_path / "test_32x32.mat", do_compression=True)))
    assert_holds(load_data(write_svhn(tmp_path / "from_one.mat", LABELS + 1), first_label=1))
    assert_holds(load_data(write_svhn(tmp_path / "more.mat", LABELS + 5)), labels=LABELS + 5)
    scipy.io.savemat(tmp_path / "other.mat", {"X": IMAGES})
    with pytest.raises(InputError, match=r"not have the layout of SVHN.*X \(uint8, \(12, 32, 32, 3\)\)"):
        load_data(str(tmp_path / "other.mat"))


def write_idx(folder, prefix, rows=slice(None), suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    contents = {
        f"{prefix}-images-idx3-ubyte{suffix}": struct.pack(">4i", 2051, len(GREY[rows]), 28, 28) + GREY[rows].tobytes(),
        f"{prefix}-labels-idx1-ubyte{suffix}": struct.pack(">2i", 2049, len(GREY[rows])) + bytes(LABELS[rows].tolist()),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(gzip.compress(content) if suffix else content)
    return [folder / name for name in contents]


def test_idx_files_as_torchvision_keeps_them(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    for suffix in ("", ".gz"):
        write_idx(raw, "t10k", suffix=suffix)
        write_idx(raw, "train", slice(3), suffix)
    for given in (tmp_path, raw.parent, raw, raw / "t10k-images-idx3-ubyte", raw / "t10k-images-idx3-ubyte.gz"):
        assert_holds(load_data(str(given)), GREY)
    assert_holds(load_data(str(raw), "train"), GREY[:3], LABELS[:3])
    with pytest.raises(InputError, match="is an IDX file of labels. Give the file of images"):
        load_data(str(raw / "t10k-labels-idx1-ubyte"))
    write_idx(tmp_path / "FashionMNIST" / "raw", "t10k")
    with pytest.raises(InputError, match="several test sets.*FashionMNIST/raw/t10k"):
        load_data(str(tmp_path))


def test_mnist_is_downloaded_once_and_keeps_the_official_order(server, monkeypatch):
    served = {"test": write_idx(server.folder, "t10k", suffix=".gz")}
    served["train"] = write_idx(server.folder, "train", slice(5), ".gz")
    monkeypatch.setattr(idx, "MNIST_URL", server.url)
    for split, paths in served.items():
        assert [path.name for path in paths] == list(idx.MNIST_FILES[split])
        monkeypatch.setitem(idx.MNIST_FILES, split, {path.name: sha256(path) for path in paths})
    assert_holds(load_data("mnist", "train"), GREY[:5], LABELS[:5])
    assert_holds(load_data("mnist"), GREY)
    served["test"][0].unlink()
    assert_holds(load_data("MNIST"), GREY)


@pytest.mark.slow
def test_mnists_addresses_and_hashes_are_those_of_tensorflow_datasets():
    import tensorflow_datasets as tfds

    rows = [line.split() for line in tfds.core.tfds_path("url_checksums/mnist.txt").read_text().splitlines()]
    ours = {f"{idx.MNIST_URL}/{name}": digest for files in idx.MNIST_FILES.values() for name, digest in files.items()}
    assert ours == {url: digest for url, _, digest, _ in rows}


@pytest.fixture
def each_format(tmp_path):
    plain, zipped = (write_idx(tmp_path / f"idx{suffix}", "t10k", suffix=suffix)[0] for suffix in ("", ".gz"))
    write_parquet(tmp_path / "a.parquet", label=LABELS)
    write_svhn(tmp_path / "a.mat")
    return [tmp_path / "a.parquet", tmp_path / "a.mat", plain, zipped]


@pytest.mark.parametrize("kept", [0, 10, 150, 3000])
def test_truncated_files(kept, each_format):
    for path in each_format:
        path.write_bytes(path.read_bytes()[:kept])
        with pytest.raises(InputError, match="truncated"):
            load_data(str(path))


def test_limits_come_before_loading(each_format, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 9000)
    for owner, reader in ((scipy.io, "loadmat"), (pq.ParquetFile, "read_row_group"), (np, "frombuffer")):
        monkeypatch.setattr(owner, reader, pytest.fail)
    for path in each_format:
        with pytest.raises(InputError, match="the limit is"):
            load_data(str(path))


def test_pictures_are_not_displaced_by_a_parquet_file_among_them(tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    pq.write_table(pa.table({"file_name": ["a.png"]}), tmp_path / "metadata.parquet")
    np.testing.assert_array_equal(load_data(str(tmp_path)).images, IMAGES[:1])
    with pytest.raises(InputError, match="one column of encoded images"):
        load_data(str(tmp_path / "metadata.parquet"))
