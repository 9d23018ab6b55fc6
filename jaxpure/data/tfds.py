"""CIFAR and ImageNet through tensorflow-datasets, without TensorFlow. Importing this module imports TFDS."""

import contextlib
import dataclasses
import io
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from jaxpure.data.cifar import read_cifar
from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import read_picture
from jaxpure.errors import InputError
from jaxpure.storage import locks
from jaxpure.storage.download import cache_folder, fetch

ARCHIVES = {
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": (
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}
"""The address and the SHA-256 of each CIFAR archive."""
IMAGENET_ARCHIVE = "ILSVRC2012_img_val.tar"
_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class JaxpureCifar10(tfds.core.GeneratorBasedBuilder):
    """The features of the stock `cifar10` builder, whose own generator imports TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")
    source, label = "cifar10", tfds.features.ClassLabel(names=_CLASSES)

    def _info(self) -> Any:
        features = {"id": tfds.features.Text(), "image": tfds.features.Image(shape=(32, 32, 3)), "label": self.label}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        archive = fetch(*ARCHIVES[self.source])
        return {split: self._generate_examples(archive, split) for split in ("train", "test")}

    def _generate_examples(self, archive: Path, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        data = read_cifar(archive, split)
        for index, (pixels, label) in enumerate(zip(data.images, data.require_labels(), strict=True)):
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "PNG")
            png.seek(0)
            yield index, {"id": f"{split}_{index:05d}", "image": png, "label": int(label)}


class JaxpureCifar100(JaxpureCifar10):
    """The builder for CIFAR-100, with its fine labels."""

    source, label = "cifar100", tfds.features.ClassLabel(num_classes=100)


def _synsets(name: str) -> list[str]:
    return tfds.core.tfds_path(f"datasets/imagenet2012/{name}.txt").read_text().split()


class JaxpureImagenet(tfds.core.GeneratorBasedBuilder):
    """The validation split in the order of its file names, with the labels that TFDS ships."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = tfds.features.FeaturesDict({"jpeg": tfds.features.Tensor(shape=(), dtype=np.bytes_)})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"validation": self._generate_examples(_imagenet_archive())}

    def _generate_examples(self, archive: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        with tarfile.open(archive) as opened:
            for index, member in enumerate(sorted(opened, key=lambda member: member.name)):
                yield index, {"jpeg": cast(IO[bytes], opened.extractfile(member)).read()}


def _data_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or cache_folder() / "tfds")


def _imagenet_archive() -> Path:
    return _data_dir() / "downloads" / "manual" / IMAGENET_ARCHIVE


def _data_source(kind: Any, split: str, check: Callable[[], object]) -> Any:
    """Prepare a split if needed, and open it. `check` finds the archive first, since TFDS would wrap its error."""
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Otherwise TFDS asks Google's bucket for metadata.
    # Hosts that share the folder take turns. No host looks without the lock, since NFS caches a missing file.
    is_read_only = _data_dir().is_dir() and not os.access(_data_dir(), os.W_OK)
    with contextlib.nullcontext() if is_read_only else locks.acquired(_data_dir() / f".{kind.name}.lock", wait=True):
        builder = kind(data_dir=_data_dir(), file_format="array_record")
        if not builder.is_prepared():
            check()
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder.as_data_source(split)


def read_cifar_named(name: str, split: str) -> Dataset:
    """Read a CIFAR split in the official order. It is prepared on first use, in `TFDS_DATA_DIR` or jaxpure's cache."""
    builder = JaxpureCifar10 if name == "cifar10" else JaxpureCifar100
    source = _data_source(builder, split, lambda: fetch(*ARCHIVES[name]))
    examples = sorted(source.__getitems__(range(len(source))), key=lambda example: example["id"])
    images, labels = (np.stack([example[key] for example in examples]) for key in ("image", "label"))
    return Dataset.from_arrays(name, images, labels)


def _imagenet_files(count: int) -> list[str]:
    return [f"ILSVRC2012_val_{number:08d}.JPEG" for number in range(1, count + 1)]


def _check_imagenet(count: int) -> None:
    archive = _imagenet_archive()
    if not archive.is_file():
        raise InputError(
            f"ImageNet cannot be downloaded automatically, because it requires a login. Download {archive.name} from "
            f"image-net.org and save it as {archive}."
        )
    try:
        with tarfile.open(archive) as opened:
            names = sorted(opened.getnames())
    except tarfile.TarError:
        names = []
    if names != _imagenet_files(count):
        raise InputError(f"{archive} is truncated, or not ImageNet's validation archive. Download it again.")


def read_imagenet(split: str, size: int) -> Dataset:
    """Open ImageNet's validation images. Only the images that a run selects are decoded."""
    if split == "train":
        raise InputError(
            "The name 'imagenet' refers only to the validation images. For the training images, give their folder."
        )
    synsets = _synsets("validation_labels")
    source = _data_source(JaxpureImagenet, "validation", lambda: _check_imagenet(len(synsets)))
    images = Cropped(lambda row: read_picture(io.BytesIO(source[row]["jpeg"])), len(source), size, IMAGENET_ARCHIVE)
    labels = np.searchsorted(sorted(_synsets("labels")), synsets)
    data, files = Dataset.on_demand("imagenet", images, labels), np.array(_imagenet_files(len(labels)), object)
    return dataclasses.replace(data, by_class=np.argsort(labels, kind="stable"), files=files)
