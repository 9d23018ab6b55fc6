"""Images that were attacked elsewhere: by another program, or in another run of ours."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.stored import UNFINISHED_KEYS, AttackedStore, exceeds_budget
from jaxpure.data import arrays
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.data.limits import check_expansion
from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.storage import files

_log = logging.getLogger("jaxpure")
_NAMES = ("adv_complete", "x_adv", "adv", "attacked")


class _Read(NamedTuple):
    images: np.ndarray
    labels: np.ndarray | None
    ids: np.ndarray | None


def _read_file(path: Path) -> _Read:
    images, labels = arrays.read_arrays(path, "test", _NAMES)
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as stored:
            if any(key in stored for key in UNFINISHED_KEYS):
                raise InputError(f"The attack in {path} is not finished. Its run's own command goes on with it.")
            if "member" in stored and "ids" in stored:
                return _Read(images, labels, stored["ids"])
    return _Read(images, labels, None)


def _read_folder(folder: Path) -> _Read:
    """Read a run folder, its `attacked/`, or one attack's folder there."""
    folder = folder / "attacked" if (folder / "attacked").is_dir() else folder
    if attacks := [path for path in files.visible(folder) if path.is_dir()]:
        if len(attacks) > 1:
            raise InputError(f"{folder} holds several attacks. Give one of: {', '.join(map(str, attacks))}.")
        (folder,) = attacks
    store = AttackedStore(folder, ".npz" if any(folder.glob("*.npz")) else ".npy")
    longest_from, parts, start = {rows.start: rows for rows in sorted(store.ranges(), key=len)}, [], 0
    while rows := longest_from.get(start):
        parts.append(_read_file(store.path(rows)))
        check_expansion(folder, sum(part.images.nbytes for part in parts))
        start = rows.stop
    if not parts:
        raise InputError(f"{folder} holds no attacked images of a run. For pictures, save them as one array.")
    columns: Any = (None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True))
    return _Read(*columns)


def read_attacked(source: Named) -> tuple[Dataset, Int[np.ndarray, " n"] | None]:
    """The images of an array, a file of arrays or a run folder, and their ids if the source has them."""
    path = Path(source.label).expanduser()
    if not isinstance(source.source, str):
        read = _Read(np.asarray(source.source), None, None)
    elif path.is_dir():
        read = _read_folder(path)
    elif path.is_file() and path.suffix.lower() in arrays.SUFFIXES:
        read = _read_file(path)
    else:
        raise InputError(f"{source} is no .npz, .npy or .pth file, and no run folder.")
    return Dataset.from_arrays(source.label, read.images, read.labels), read.ids


class AttackedFile(NamedTuple):
    """`data` has an attacked image for each image of a job, under the same id. `sha256` covers the whole file."""

    data: Dataset
    sha256: str

    @classmethod
    def open(cls, source: Named, clean: Dataset) -> "AttackedFile":
        """Read the source's first rows, and refuse them unless they can be attacks on the clean images."""
        whole, ids = read_attacked(source)
        if len(whole) < len(clean):
            raise InputError(f"{source} holds {len(whole):,} images, not {len(clean):,}. Lower --images.")
        if len(whole) > len(clean):
            _log.warning("%s holds %s images, of which the first %s are scored.", source, len(whole), len(clean))
        data = whole[: len(clean)]
        data = data.with_channels(clean.channels) if is_grey(data.images) else data
        if data.image_shape != clean.image_shape:
            raise InputError(
                f"{source} holds images of shape {data.image_shape}, and {clean.name} {clean.image_shape}."
            )
        for what, own, wanted in (("id", ids, clean.ids), ("label", data.labels, clean.require_labels())):
            if own is not None and len(differing := np.flatnonzero(own[: len(clean)] != wanted)):
                row = differing[0]
                raise InputError(
                    f"Row {row} of {source} has the {what} {own[row]}, and the selected image {wanted[row]}. "
                    "Select the images that were attacked, with --data, --offset, --subset-seed and --classes."
                )
        return cls(dataclasses.replace(data, ids=clean.ids), whole.digest())

    def why_not_within(self, ball: Ball, clean: Dataset) -> str | None:
        """A message for the user if some of the images lie outside the ball, and otherwise None."""
        distances = np.asarray(ball.length(self.data.floats() - clean.floats()))
        if not (count := int(exceeds_budget(distances, ball.budget).sum())):
            return None
        return (
            f"{self.data.name} has {count:,} of {len(clean):,} images beyond the {ball.norm} budget of "
            f"{ball.budget:.4g}, at up to {distances.max():.4g}. Its rows must be the selected images, in order, and "
            "within --budget under --norm."
        )

    def of(self, ids: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch h w c"]:
        """The images with those ids."""
        order = np.argsort(self.data.ids)
        return self.data[order[np.searchsorted(self.data.ids, ids, sorter=order)]].floats()
