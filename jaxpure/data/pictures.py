"""PNG and JPEG files as RGB arrays."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps

from jaxpure.data.cropping import Cropped
from jaxpure.data.dataset import Dataset
from jaxpure.data.limits import check_expansion
from jaxpure.errors import InputError

MAX_PIXELS = 64_000_000
_SUFFIXES = (".png", ".jpg", ".jpeg")


def _natural(path: Path) -> list[int | str]:
    """Orders 2 before 10, and ignores letter case."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.as_posix().casefold())]


def picture_files(folder: Path) -> list[Path]:
    """The PNG and JPEG files below a folder, in natural order, leaving out hidden files and folders."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    shown = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return sorted(sorted(shown), key=_natural)


@contextlib.contextmanager
def _opened(path: Path | IO[bytes]) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=("PNG", "JPEG")) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            yield picture
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError) as error:
        raise InputError(f"{path} is truncated, or not a PNG or JPEG image ({error}).") from None


def read_picture(path: Path | IO[bytes], size: int | None = None) -> UInt8[np.ndarray, "h w 3"]:
    """The picture as a viewer shows it: upright, over white, in 8 bits. `size` crops a square and scales it."""
    with _opened(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scale
            picture = Image.fromarray(to_bytes(np.asarray(picture) / 65535))
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC) if size else picture)


def to_bytes(images: Float[np.ndarray, "..."]) -> UInt8[np.ndarray, "..."]:
    """Values in [0, 1] rounded to 8 bits."""
    return np.round(np.clip(images, 0, 1) * 255).astype(np.uint8)


def read_folder(folder: Path, crop: int | None = None) -> Dataset:
    """The pictures of a folder. Subfolders are classes: numbered by their names if those are numbers, else A-Z.

    Classes take turns, so that the first N images are not all of one class. With `crop`, pictures may have any size.
    """
    paths = picture_files(folder)
    if not paths:
        raise InputError(f"{folder} holds no PNG or JPEG images.")
    groups: dict[str, list[Path]] = {}
    for path in paths:
        parts = path.relative_to(folder).parts
        groups.setdefault(parts[0] if len(parts) > 1 else "", []).append(path)
    if "" in groups and len(groups) > 1:
        raise InputError(f"{groups[''][0]} lies beside the class folders of {folder}, so it has no label.")
    numbered = all(name.isdecimal() for name in groups)
    labels = {name: int(name) if numbered else index for index, name in enumerate(sorted(groups, key=str.casefold))}
    rows = sorted((turn, labels[name], path) for name, group in groups.items() for turn, path in enumerate(group))

    classes = None if "" in groups else np.array([row[1] for row in rows])
    if crop:
        listing = "".join(f"{path.relative_to(folder).as_posix()} {path.stat().st_size}\n" for _, _, path in rows)
        return Dataset.on_demand(
            str(folder), Cropped(lambda row: read_picture(rows[row][2]), len(rows), crop, listing), classes
        )

    first = read_picture(paths[0])
    check_expansion(folder, first.nbytes * len(paths))
    images = np.empty((len(paths), *first.shape), np.uint8)
    for index, (_, _, path) in enumerate(rows):
        picture = read_picture(path)
        if picture.shape != first.shape:
            sizes = [f"{p.shape[1]}x{p.shape[0]}" for p in (picture, first)]
            raise InputError(
                f"{path} is {sizes[0]} but {paths[0]} is {sizes[1]}; a data set has one size. Give --crop."
            )
        images[index] = picture
    return Dataset.from_arrays(str(folder), images, classes)
