"""An attack's state on disk: one `.npz` per range of images, which ends as the attacked images and their labels."""

import hashlib
import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxpure import files
from jaxpure.attacks.campaign import Standing

_log = logging.getLogger("jaxpure")


class Standings:
    """The files of one attack, under `attacked/` in a run folder, whose format they share."""

    def __init__(self, run: Path, names: Sequence[str]) -> None:
        readable = "_".join(re.sub(r"[^a-z0-9-]+", "-", name.lower())[:40] for name in names)
        self.folder = run / "attacked" / f"{readable}_{hashlib.sha256('/'.join(names).encode()).hexdigest()[:6]}"

    def _path(self, rows: range) -> Path:
        return self.folder / f"{rows.start:06d}-{rows.stop:06d}.npz"

    def begun(self) -> list[range]:
        """The ranges that have a file."""
        return sorted((range(*map(int, path.stem.split("-"))) for path in self.folder.glob("[0-9]*-*.npz")), key=len)

    def load(self, rows: range) -> Standing | None:
        """The stored state, or None if there is none to go on from."""
        if not self._path(rows).exists():
            return None
        try:
            with self._path(rows).open("rb") as handle, np.load(handle, allow_pickle=False) as stored:
                return dict(stored)
        except (zipfile.BadZipFile, ValueError, EOFError):
            _log.warning("%s is damaged, so its attack starts again.", self._path(rows))
            return None

    def save(self, rows: range, standing: Standing) -> None:
        """Replace the stored state, whole or not at all."""
        with files.atomic(self._path(rows)) as partial:
            np.savez(partial, allow_pickle=False, **standing)
