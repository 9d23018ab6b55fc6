"""A study's attacked images. Each is attacked once, so all experiments and couplings see the same perturbation."""

import functools
import itertools
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxpure import files
from jaxpure.attacks.pgd import attack_classifier
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import InputError
from jaxpure.protocols import Logits
from jaxpure.sharding import Sharded, replicated
from jaxpure.study.settings import Study


class AttackedImages:
    """Made when first asked for, and kept under `attacked/` in the run folder, in files named by their rows."""

    def __init__(self, run: Path, study: Study, logits: Logits, data: Dataset) -> None:
        self._folder, self._seed, self._logits, self._data = run / "attacked", study.seed, logits, data
        self._attack = Sharded(functools.partial(attack_classifier, settings=study.attack), (None, 0, 0, 0), 0)

    def at(self, rows: range) -> Float[np.ndarray, "rows h w c"]:
        """Those of the run's rows."""
        images = self._stored(rows)
        for is_stored, group in itertools.groupby(rows, set(images).__contains__):
            if not is_stored:
                new = list(group)
                images |= zip(new, self._make(range(new[0], new[-1] + 1)), strict=True)
        return np.stack([images[row] for row in rows])

    def _stored(self, rows: range) -> dict[int, np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for path in self._folder.glob("[0-9]*-*.npy"):
            in_file = range(*map(int, path.stem.split("-")))
            if wanted := set(rows).intersection(in_file):
                try:
                    images = np.load(path, mmap_mode="r")
                except (ValueError, EOFError):
                    raise InputError(f"{path} is damaged. Delete it, and its images will be attacked again.") from None
                found |= {row: np.array(images[row - in_file.start]) for row in wanted}
        return found

    def _make(self, rows: range) -> np.ndarray:
        data = self._data[rows.start : rows.stop]
        keys = image_keys(self._seed, data.ids)
        images = np.asarray(self._attack(replicated(self._logits), data.floats(), data.require_labels(), keys))
        with files.atomic(self._folder / f"{rows.start:06d}-{rows.stop:06d}.npy") as partial:
            np.save(partial, images)
        return images
