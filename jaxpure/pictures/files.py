"""Finding and reading the input image files, and writing each result under its input's name."""

import collections
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxpure.data.limits import check_expansion
from jaxpure.data.listing import picture_files
from jaxpure.data.pictures import FORMAT_NAMES, as_picture, read_picture
from jaxpure.errors import InputError
from jaxpure.storage import files

SHEET, ROUNDS = "before-and-after.png", "dual-path-rounds.png"


class Pictures(NamedTuple):
    """Input files, the names of their outputs, and their pixels."""

    paths: list[Path]
    outputs: list[Path]
    pixels: UInt8[np.ndarray, "n h w c"]


def _named(inputs: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Map each input file to its path relative to the folder in which it was found."""
    named = {}
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist.")
        if given.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{given} is inside --out {out}, where it could be overwritten. Choose another --out.")
        if given.is_file():
            named[given] = Path(given.name)
            continue
        # Earlier results in a subfolder of the input are not inputs.
        found = [path for path in picture_files(given) if not path.resolve().is_relative_to(out.resolve())]
        if not found:
            raise InputError(f"{given} does not contain any {FORMAT_NAMES} images.")
        named |= {path: path.relative_to(given) for path in found}
    return named


def _pixels(paths: list[Path], size: int | None, resize: bool) -> UInt8[np.ndarray, "n h w 3"]:
    """Read the images, which must have the same shape. If the models were trained at a `size`, one side must match."""
    sides = read_picture(paths[0]).shape[:2] if size is None or not resize else (size, size)
    taker = f"{paths[0]} is"
    if resize or size not in (None, *sides):
        sides, taker = (size or min(sides),) * 2, "the model expects"
    check_expansion("The input", len(paths) * math.prod(sides) * 3)
    pixels = []
    for path in paths:
        pixels.append(read_picture(path, sides[0] if resize else None))
        height, width = pixels[-1].shape[:2]
        if (height, width) != sides:
            raise InputError(
                f"{path} is {width}x{height}, but {taker} {sides[1]}x{sides[0]}. Add --resize to crop and scale it."
            )
    return np.stack(pixels)


def outputs_by_input(inputs: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Find every input file and choose its output's name, so that bad paths are refused before any work."""
    if out.is_file() or (files.visible(out) and not (out / SHEET).exists()):
        raise InputError(
            f"{out} is not empty, and does not contain earlier results of 'jaxpure purify'. Choose another --out."
        )
    named = _named(inputs, out)
    # Results are PNG, since JPEG would add its own filtering. a.jpg keeps its suffix if a.png is there too.
    stems = collections.Counter([SHEET, ROUNDS, *(str(name.with_suffix(".png")).casefold() for name in named.values())])
    outputs: dict[str, tuple[Path, Path]] = {}
    for path, name in named.items():
        target = name.with_suffix(".png")
        target = target if stems[str(target).casefold()] == 1 else name.with_name(f"{name.name}.png")
        if (other := outputs.setdefault(str(target).casefold(), (path, out / target))[0]) != path:
            raise InputError(
                f"The results for {other} and {path} would both be written to {target}. Give the folder that contains "
                "both files instead."
            )
    return dict(outputs.values())


def read_pictures(outputs: Mapping[Path, Path], size: int | None, resize: bool) -> Pictures:
    """Read the inputs that `outputs_by_input` found, for models that expect images of that `size`."""
    return Pictures(list(outputs), list(outputs.values()), _pixels(list(outputs), size, resize))


def save_pictures(pictures: Pictures, purified: np.ndarray) -> None:
    """Write each purified image to its output path."""
    for target, pixels in zip(pictures.outputs, purified, strict=True):
        with files.atomic(target) as partial:
            as_picture(pixels).save(partial)
