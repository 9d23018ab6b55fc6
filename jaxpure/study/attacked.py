"""A study's attacked images. Each is attacked once, so all experiments and couplings see the same perturbation."""

import functools
import itertools
import logging
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxpure.attacks.ball import Ball
from jaxpure.attacks.pgd import attack_classifier
from jaxpure.attacks.stored import could_be_attacks, files_by_rows, named_by_rows
from jaxpure.data.dataset import Dataset
from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import RunError
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits
from jaxpure.storage import files
from jaxpure.study.settings import Study

_log = logging.getLogger("jaxpure")


def _hash_file(path: Path) -> Path:
    return path.with_suffix(".sha256")


class AttackedImages:
    """Made when first asked for, and kept under `attacked/` in the run folder, in files named by their rows."""

    def __init__(self, run: Path, study: Study, logits: Logits, data: Dataset) -> None:
        self.folder, self._seed, self._logits, self._data = run / "attacked", study.seed, logits, data
        self._attack = Sharded(functools.partial(attack_classifier, settings=study.attack), (None, 0, 0, 0), 0)
        self._ball = Ball(study.attack.budget, study.attack.norm)
        self._files: dict[range, Path] = {}
        self._verified: set[Path] = set()

    def find_files(self) -> None:
        """Learn of the files that others wrote: an earlier call, or another host."""
        self._files = files_by_rows(self.folder, ".npy")

    def at(self, rows: range) -> Float[np.ndarray, "rows h w c"]:
        """Those of the run's rows."""
        images = self._stored(rows)
        for is_stored, group in itertools.groupby(rows, set(images).__contains__):
            if not is_stored:
                new = list(group)
                images |= zip(new, self._make(range(new[0], new[-1] + 1)), strict=True)
        return np.stack([images[row] for row in rows])

    def memory(self, images: int) -> int:
        """The bytes that an attack on so many needs on a device."""
        data = self._data[np.arange(images) % len(self._data)]
        return self._attack.memory(self._logits, data.floats(), data.require_labels(), image_keys(0, data.ids))

    def _stored(self, rows: range) -> dict[int, np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for in_file, path in list(self._files.items()):
            if not (wanted := range(max(rows.start, in_file.start), min(rows.stop, in_file.stop))):
                continue
            if path in self._verified or self._is_sound(path, in_file):
                self._verified.add(path)
                images = np.load(path, mmap_mode="r")
                found |= {row: np.array(images[row - in_file.start]) for row in wanted}
            else:
                _log.warning("%s is damaged or altered, so its images are attacked again.", path)
                self._files.pop(in_file).unlink(missing_ok=True)
        return found

    def _is_sound(self, path: Path, rows: range) -> bool:
        """A file from before there were hashes must at least hold attacks on its images."""
        try:
            if _hash_file(path).exists():
                return _hash_file(path).read_text("utf-8").split() == [files.sha256(path), path.name]
            images, clean = np.lib.format.open_memmap(path, "r"), self._data[rows.start : rows.stop].floats()
            return len(images) == len(rows) and could_be_attacks(images[: len(clean)], clean, self._ball)
        except (ValueError, TypeError, EOFError, FileNotFoundError):
            return False

    def _make(self, rows: range) -> np.ndarray:
        data = self._data[rows.start : rows.stop]
        keys = image_keys(self._seed, data.ids)
        predict_all(self._logits, data.floats(), data.ids)  # Names an image whose logits are not finite.
        images = np.asarray(self._attack(replicated(self._logits), data.floats(), data.require_labels(), keys))
        for image in data.ids[~np.isfinite(images).all((1, 2, 3))]:
            raise RunError(
                f"The classifier's gradient is not finite in the attack on image {image}. Finished work is kept, and "
                "the same command goes on once the gradient is mended."
            )
        predict_all(self._logits, images, (f"{image}, attacked," for image in data.ids))
        path = named_by_rows(self.folder, rows, ".npy")
        with files.atomic(path) as partial:
            np.save(partial, images)
            files.write_text(_hash_file(path), f"{files.sha256(partial)}  {path.name}\n")
        self._files[rows] = path
        self._verified.add(path)
        return images
