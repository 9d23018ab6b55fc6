"""A pack: one file with a score model, a classifier and labelled images. Reading its manifest needs no JAX."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.rounding import Arrays, decode
from jaxpure.errors import InputError
from jaxpure.storage import files

FORMAT = 2
ROLES = ("score", "classifier")
RESULTS_BYTES = 4 * 2**20
"""The room that a pack leaves for the results of earlier calls, which travel with it."""


def write_content(path: Path, models: dict[str, Arrays], images: np.ndarray) -> None:
    """Write each role's encoded weights, and the uint8 NHWC images as one tall PNG."""
    picture = io.BytesIO()
    Image.fromarray(np.concatenate(images).squeeze()).save(picture, "PNG", optimize=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("images.png"), picture.getvalue())
        for role, encoded in models.items():
            for name, stored in encoded.items():
                archive.writestr(zipfile.ZipInfo(f"{role}/{name}"), stored.tobytes())


def add_manifest(path: Path, manifest: dict[str, Any]) -> None:
    """Finish the pack that `write_content` began. The same content gives the same bytes at any time."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo("pack.json"), json.dumps({"format": FORMAT, **manifest}), zipfile.ZIP_DEFLATED)


def read_manifest(path: Path) -> dict[str, Any]:
    """Verify all of the pack's checksums, and return its manifest."""
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            manifest = json.loads(archive.read("pack.json"))
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a complete pack ({error}). Make one with python -m benchmarks.pack.") from None
    if manifest.get("format") != FORMAT:
        raise InputError(
            f"{path} has format {manifest.get('format')}, not {FORMAT}. Make it again with python -m benchmarks.pack."
        )
    return manifest


def unpack(path: Path, folder: Path) -> dict[str, str]:
    """Return the flags `score`, `classifier` and `data` for the pack's content, which is put in `folder` once.

    The models become model folders, so their weights are checked against their hashes whenever they are read.
    """
    import orbax.checkpoint as ocp

    if not folder.exists():
        manifest = read_manifest(path)
        with zipfile.ZipFile(path) as archive, files.atomic(folder) as partial, ocp.StandardCheckpointer() as writer:
            for role in ROLES:
                parts = {name: archive.read(f"{role}/{name}") for name in ("floats", "integers")}
                stored = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
                files.write_json(partial / role / "model.json", manifest[role]["model"])
                writer.save(partial.absolute() / role / "weights", decode(stored, manifest[role]["shapes"]))
            picture = np.asarray(Image.open(io.BytesIO(archive.read("images.png"))))
            images = picture.reshape(-1, *manifest["image_shape"])
            np.savez(partial / "images.npz", images=images, labels=manifest["labels"])
    return {role: str(folder / role) for role in ROLES} | {"data": str(folder / "images.npz")}
