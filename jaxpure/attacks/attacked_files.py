"""Images that were attacked elsewhere: by another program, or in another run of jaxpure."""

import dataclasses
import hashlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.stored import UNFINISHED_KEYS, AttackedStore
from jaxpure.contracts.outputs import described
from jaxpure.data import arrays
from jaxpure.data.dataset import Dataset, is_grey
from jaxpure.data.limits import check_expansion
from jaxpure.data.listing import files_below, is_picture, subfolders
from jaxpure.data.pairing import pair_by_name
from jaxpure.data.pictures import stack_pictures
from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.storage import files
from jaxpure.threats.base import ThreatModel, exceeds_budget
from jaxpure.threats.host import on_host

_log = logging.getLogger("jaxpure")
_NAMES = ("adv_complete", "x_adv", "adv", "attacked")


class _Read(NamedTuple):
    images: np.ndarray
    labels: np.ndarray | None
    ids: np.ndarray | None = None
    points: np.ndarray | None = None


class Attacked(NamedTuple):
    """A source's attacked images, with their ids and underlying points (such as flows), if the source has those."""

    images: "Dataset | PictureFolder"
    ids: Int[np.ndarray, " n"] | None = None
    points: Float[np.ndarray, "n h w values"] | None = None


def _read_file(path: Path, points: str | None) -> _Read:
    images, labels = arrays.read_arrays(path, "test", _NAMES)
    if path.suffix.lower() != ".npz":
        return _Read(images, labels)
    with arrays.opened_npz(path) as stored:
        if any(key in stored for key in UNFINISHED_KEYS):
            raise InputError(
                f"The attack in {path} is not finished. To resume it, repeat the command that began that run."
            )
        own = next((stored[name] for name in stored if name.lower() == points), None)
        return _Read(images, labels, stored.get("ids") if "member" in stored else None, own)


def _store(folder: Path) -> AttackedStore:
    return AttackedStore(folder, ".npz" if any(folder.glob("*.npz")) else ".npy")


def _holds_pictures(folder: Path) -> bool:
    """Whether the folder holds attacked images as image files. The image files in a run folder are only figures."""
    is_of_a_run = (folder / "run.json").exists() or any(_store(path).ranges() for path in (folder, *subfolders(folder)))
    return not is_of_a_run and any(map(is_picture, files_below(folder)))


def _read_run(folder: Path, points: str | None) -> _Read:
    """Read the `attacked/` of a run folder, or one attack's folder there."""
    if attacks := [path for path in files.visible(folder) if path.is_dir()]:
        if len(attacks) > 1:
            raise InputError(
                f"{folder} holds the images of several attacks. Give one of these folders: "
                f"{', '.join(map(str, attacks))}."
            )
        (folder,) = attacks
    store = _store(folder)
    longest_from, parts, start = {rows.start: rows for rows in sorted(store.ranges(), key=len)}, [], 0
    while rows := longest_from.get(start):
        parts.append(_read_file(store.path(rows), points))
        check_expansion(folder, sum(part.images.nbytes for part in parts))
        start = rows.stop
    if not parts:
        raise InputError(f"{folder} holds neither the attacked images of a jaxpure run nor any image files.")
    columns: Any = (None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True))
    return _Read(*columns)


class PictureFolder:
    """A folder of attacked image files, each named as its clean file. Only the files that are needed are read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, list(filter(is_picture, files_below(folder)))
        self._names = [path.relative_to(folder).as_posix() for path in self._paths]

    def __len__(self) -> int:
        return len(self._paths)

    def digest(self) -> str:
        """A SHA-256 of all image files and their names, so that it does not change when a run is extended to more."""
        listing = "".join(f"{name} {files.sha256(self._folder / name)}\n" for name in sorted(self._names))
        return hashlib.sha256(listing.encode(errors="replace")).hexdigest()

    def paired_with(self, clean: Dataset) -> Dataset:
        """Return the attacked image for each clean image, in the order of the clean images."""
        if clean.files is None:
            raise InputError(
                f"The image files in {self._folder} are paired with the clean images by file name, but {clean.name} "
                "has no file names. Give the clean images as a folder in --data, or save the attacked images as one "
                "array, in the order of the clean images."
            )
        pairs = dict(zip(clean.files, pair_by_name(list(clean.files), self._names, self._folder), strict=True))
        if missing := [name for name, found in pairs.items() if not found]:
            raise InputError(
                f"{self._folder} has no image file for {len(missing):,} of the {len(clean):,} selected images, such "
                f"as {missing[0]}. Give each attacked file the name of its clean file, and select the images that "
                "were attacked with --data, --images, --offset, --subset-seed and --classes."
            )
        for name, found in pairs.items():
            if len(found) > 1:
                raise InputError(
                    f"{self._names[found[0]]} and {self._names[found[1]]} in {self._folder} could both be the "
                    f"attacked version of {name}. Give a folder with one attacked file for each image."
                )
        paths = [self._paths[found[0]] for found in pairs.values()]
        images = stack_pictures(self._folder, len(paths), paths.__getitem__, "Save all at the classifier's input size.")
        return Dataset.from_arrays(str(self._folder), images)


def read_attacked(source: Named, points: str | None = None) -> Attacked:
    """Read attacked images from an array, a file or a folder. `points` names a further array to read from an .npz."""
    path = Path(source.label).expanduser()
    if not isinstance(source.source, str):
        read = _Read(np.asarray(source.source), None)
    elif path.is_dir():
        path = path / "attacked" if (path / "attacked").is_dir() else path
        if _holds_pictures(path):
            return Attacked(PictureFolder(path))
        read = _read_run(path, points)
    elif path.is_file() and path.suffix.lower() in arrays.SUFFIXES:
        read = _read_file(path, points)
    else:
        raise InputError(
            f"{source} is not an .npz, .npy or .pth file, a folder of image files or a run folder. Check the path "
            "given to --attacked."
        )
    return Attacked(Dataset.from_arrays(source.label, read.images, read.labels), read.ids, read.points)


def read_enough(source: Named, images: int, threat: ThreatModel) -> Attacked:
    """Call `read_attacked`, and refuse a source with too few images or without the points that the budget bounds.

    Image files are paired by name, so their number is not checked here.
    """
    points = None if threat.stored_as == "images" else threat.stored_as
    found = read_attacked(source, points)
    if isinstance(found.images, Dataset) and len(found.images) < images:
        raise InputError(
            f"{source} holds only {len(found.images):,} attacked images, but {images:,} are selected. Lower --images."
        )
    if points and found.points is None:
        raise InputError(
            f"Under --norm {threat.norm} the budget bounds the {points}, but {source} holds only images. Give an .npz "
            f"file with the arrays 'images' and '{points}', or the folder of a run that used this norm."
        )
    return found


def _checked_points(source: Named, found: np.ndarray, data: Dataset, clean: Dataset, threat: ThreatModel) -> np.ndarray:
    """Refuse points that do not reproduce the source's images, since their convention must differ from jaxpure's."""
    x, name, points = clean.floats(), threat.stored_as, found[: len(clean)] if found.ndim else found
    if points.shape != (shape := threat.origin(x).shape) or points.dtype.kind != "f":
        raise InputError(f"The {name} in {source} must be floats of shape {shape}, not {described(points)}.")
    points = points.astype(np.float32)
    differences = np.abs(on_host(threat.image, x, points) - data.floats()).max((1, 2, 3))
    if count := int((~(differences <= 1 / 255)).sum()):
        raise InputError(
            f"The {name} in {source} does not reproduce the images stored with it, in {count:,} of {len(clean):,} "
            "rows. Check the order of its components, its units and the selection of clean images."
        )
    return points


class AttackedFile(NamedTuple):
    """Images that were attacked elsewhere, matched with the clean images of a job.

    `data` has an attacked image for each clean image, under the same id. `sha256` is the hash of the whole source.
    """

    data: Dataset
    sha256: str
    from_pictures: bool = False
    points: Float[np.ndarray, "n h w values"] | None = None
    """The points that the images were made from, such as flows, if the threat model bounds those and not the images."""

    @classmethod
    def open(cls, source: Named, clean: Dataset, threat: ThreatModel) -> "AttackedFile":
        """Read an attacked image for each clean one, and refuse those that cannot be attacks on the clean images."""
        whole, ids, points = read_enough(source, len(clean), threat)
        data = whole.paired_with(clean) if isinstance(whole, PictureFolder) else whole[: len(clean)]
        if len(whole) > len(clean):
            scored = len(clean) if isinstance(whole, PictureFolder) else f"the first {len(clean)}"
            _log.warning("%s holds %s attacked images, of which only %s are scored.", source, len(whole), scored)
        data = data.with_channels(clean.channels) if is_grey(data.images) else data
        if data.image_shape != clean.image_shape:
            raise InputError(
                f"{source} holds images of shape {data.image_shape}, but the clean images of {clean.name} have the "
                f"shape {clean.image_shape}. The shapes must be equal."
            )
        for what, own, wanted in (("id", ids, clean.ids), ("label", data.labels, clean.require_labels())):
            if own is not None and len(differing := np.flatnonzero(own[: len(clean)] != wanted)):
                row = differing[0]
                raise InputError(
                    f"Row {row} of {source} has the {what} {own[row]}, but the selected clean image in that row has "
                    f"the {what} {wanted[row]}. Select the images that were attacked with --data, --offset, "
                    "--subset-seed and --classes."
                )
        points = None if points is None else _checked_points(source, points, data, clean, threat)
        return cls(dataclasses.replace(data, ids=clean.ids), whole.digest(), isinstance(whole, PictureFolder), points)

    def why_not_within(self, threat: ThreatModel, clean: Dataset) -> str | None:
        """A message for the user if the threat model does not allow some of the images, and otherwise None."""
        x, points = clean.floats(), self.of(clean.ids)
        if count := int((~on_host(threat.is_in_range, x, points)).sum()):
            return f"The {threat.stored_as} of {self.data.name} is out of range in {count:,} of {len(clean):,} rows."
        distances = on_host(threat.distance, x, points)
        if not (count := int(exceeds_budget(distances, threat.budget).sum())):
            return None
        advice = (
            "Each image file must be within --budget of its clean image under --norm. Saving as JPEG changes the "
            "pixels, and so does rounding to 8 bits, which --quantize allows for."
            if self.from_pictures
            else "Its rows must match the selected clean images, in order, and be within --budget under --norm."
        )
        return (
            f"{self.data.name} has {count:,} of {len(clean):,} images beyond the {threat.norm} budget of "
            f"{threat.budget:.4g}, at distances of up to {distances.max():.4g}. {advice}"
        )

    def of(self, ids: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch h w values"]:
        """The points of the images with those ids."""
        order = np.argsort(self.data.ids)
        rows = order[np.searchsorted(self.data.ids, ids, sorter=order)]
        return self.data[rows].floats() if self.points is None else self.points[rows]
