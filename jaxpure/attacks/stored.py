"""The store of attacked images under `attacked/`, in a study's folder and in an evaluation's."""

import contextlib
import dataclasses
import hashlib
import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from jaxpure.storage import files
from jaxpure.threats.base import ThreatModel
from jaxpure.threats.host import on_host

_log = logging.getLogger("jaxpure")
_Loaded = TypeVar("_Loaded")
UNFINISHED_KEYS = ("search.tick", "between_stages")
"""An evaluation's file has one of these keys until its attack ends."""


def with_room_for_bytes(threat: ThreatModel, shape: tuple[int, ...]) -> ThreatModel:
    """The threat model, widened by as much as rounding to 8 bits can move an image of that shape."""
    black = np.zeros((1, *shape), np.float32)
    return dataclasses.replace(
        threat, budget=threat.budget + float(on_host(threat.distance, black, black + 0.5 / 255)[0])
    )


def _could_be_attacks(points: np.ndarray, clean: np.ndarray, threat: ThreatModel) -> bool:
    if points.shape != threat.origin(clean).shape or points.dtype != np.float32:
        return False
    return bool(on_host(threat.allows, clean, points).all())


def _digest(path: Path, arrays: Mapping[str, Any]) -> str:
    """A hash of the arrays, and of the place that they belong in."""
    digest = hashlib.sha256(f"{path.parent.name}/{path.name}".encode())
    for key in sorted(arrays):
        array = np.asarray(arrays[key])
        digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class AttackedStore:
    """One attack's images, in a file for each range of rows.

    An .npz holds the attack's state and a hash beside the `images`. An .npy holds the images alone, and has its hash in
    a file beside it.
    """

    folder: Path
    suffix: Literal[".npy", ".npz"]

    def path(self, rows: range) -> Path:
        """The file for those rows."""
        return self.folder / f"{rows.start:06d}-{rows.stop:06d}{self.suffix}"

    def ranges(self) -> list[range]:
        """The rows of each file. A file of any other name, such as a copy, is ignored."""
        paths = sorted(self.folder.glob(f"*{self.suffix}"))
        matches = filter(None, (re.fullmatch(r"([0-9]{6,10})-([0-9]{6,10})", path.stem) for path in paths))
        return [rows for match in matches if (rows := range(int(match[1]), int(match[2])))]

    def write(self, rows: range, arrays: Mapping[str, Any]) -> None:
        """Replace the file for those rows, atomically."""
        with files.atomic(path := self.path(rows)) as partial:
            if self.suffix == ".npz":
                np.savez(partial, allow_pickle=False, sha256=_digest(path, arrays), **arrays)
            else:
                np.save(partial, arrays["images"])
                files.write_text(path.with_suffix(".sha256"), f"{files.sha256(partial)}  {path.name}\n")

    def read(self, rows: range) -> dict[str, Any]:
        """Return a file's arrays, or an empty dict if the file is damaged or does not match its stored hash."""
        path = self.path(rows)
        damage = (zipfile.BadZipFile, zlib.error, ValueError, TypeError, LookupError, EOFError, FileNotFoundError)
        with contextlib.suppress(*damage), path.open("rb") as handle:
            if self.suffix == ".npz":
                arrays = dict(np.load(handle, allow_pickle=False))
                return arrays if str(arrays.pop("sha256", "")) in ("", _digest(path, arrays)) else {}
            hashes = path.with_suffix(".sha256")
            if not hashes.exists() or hashes.read_text("utf-8").split() == [files.sha256(path), path.name]:
                return {"images": np.array(np.lib.format.open_memmap(path, "r"))}
        return {}

    def load(
        self, rows: range, clean: np.ndarray, threat: ThreatModel, parse: Callable[[Any], _Loaded]
    ) -> _Loaded | None:
        """Parse a file's arrays, or warn and return None unless its first points are attacks on the `clean` images."""
        with contextlib.suppress(ValueError, TypeError, LookupError):
            arrays = self.read(rows)
            points = arrays[threat.stored_as]
            if len(points) == len(rows) and _could_be_attacks(points[: len(clean)], clean, threat):
                return parse(arrays)
        _log.warning("%s is damaged or altered, so its images will be attacked again.", self.path(rows))
        return None
