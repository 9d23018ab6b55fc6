"""CIFAR-10 through tensorflow-datasets, without TensorFlow. Importing this module imports TFDS."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from jaxpure.data.cifar import read_cifar
from jaxpure.data.dataset import Dataset
from jaxpure.download import cache_folder, fetch

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class JaxpureCifar10(tfds.core.GeneratorBasedBuilder):
    """The features of the stock `cifar10` builder, whose own generator imports TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {
            "id": tfds.features.Text(),
            "image": tfds.features.Image(shape=(32, 32, 3)),
            "label": tfds.features.ClassLabel(names=_CLASSES),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        archive = fetch(URL, SHA256)
        return {split: self._generate_examples(archive, split) for split in ("train", "test")}

    def _generate_examples(self, archive: Path, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        data = read_cifar(archive, split)
        for index, (pixels, label) in enumerate(zip(data.images, data.require_labels(), strict=True)):
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "PNG")
            png.seek(0)
            yield index, {"id": f"{split}_{index:05d}", "image": png, "label": int(label)}


def read_tfds(split: str) -> Dataset:
    """A split in the official order, prepared on first use under `TFDS_DATA_DIR` or else in our cache."""
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Otherwise TFDS asks Google's bucket for metadata.
    builder = JaxpureCifar10(
        data_dir=os.environ.get("TFDS_DATA_DIR") or cache_folder() / "tfds", file_format="array_record"
    )
    if not builder.is_prepared():
        fetch(URL, SHA256)  # Here, because TFDS would wrap the message of a failure in its own.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    source = builder.as_data_source(split)
    examples = sorted(source.__getitems__(range(len(source))), key=lambda example: example["id"])
    images, labels = (np.stack([example[key] for example in examples]) for key in ("image", "label"))
    return Dataset.from_arrays("cifar10", images, labels)
