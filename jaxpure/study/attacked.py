"""A study's attacked images. Each is attacked once, so all experiments and couplings see the same perturbation."""

import itertools
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxpure.activity import doing
from jaxpure.attacks.on_classifier import ClassifierAttack
from jaxpure.attacks.stored import AttackedStore
from jaxpure.data.dataset import Dataset
from jaxpure.protocols import Logits
from jaxpure.study.settings import Study
from jaxpure.threats.norms import threat_model


class AttackedImages:
    """Attacks images when they are first requested, and stores them under `attacked/` in the run folder."""

    def __init__(self, run: Path, study: Study, logits: Logits, data: Dataset) -> None:
        self.store = AttackedStore(run / "attacked", ".npy")
        self._data = data
        self._attack = ClassifierAttack(logits, study.attack, study.seed)
        self._threat = threat_model(study.attack.norm, study.attack.budget)
        self._ranges: set[range] = set()

    def find_files(self) -> None:
        """Find the files that an earlier call or another host wrote."""
        self._ranges = set(self.store.ranges())

    def at(self, rows: range) -> Float[np.ndarray, "rows h w c"]:
        """The attacked images of those rows of the run."""
        images = self._stored(rows)
        for is_stored, group in itertools.groupby(rows, set(images).__contains__):
            if not is_stored:
                new = list(group)
                images |= zip(new, self._make(range(new[0], new[-1] + 1)), strict=True)
        return np.stack([images[row] for row in rows])

    def memory(self, images: int) -> int:
        """The bytes that an attack on this many images needs on a device."""
        return self._attack.memory(self._data[np.arange(images) % len(self._data)])

    def _stored(self, rows: range) -> dict[int, np.ndarray]:
        found: dict[int, np.ndarray] = {}
        overlapping = [own for own in self._ranges if own.start < rows.stop and rows.start < own.stop]
        for own in sorted(overlapping, key=lambda own: (own.start, own.stop)):
            clean = self._data[own.start : own.stop].floats()
            if (images := self.store.load(own, clean, self._threat, lambda arrays: arrays["images"])) is not None:
                found |= zip(own, images, strict=True)
            else:
                self._ranges.remove(own)
                self.store.path(own).unlink(missing_ok=True)
        return found

    @doing("Running the attack", compiles="the attack")
    def _make(self, rows: range) -> np.ndarray:
        images = self._attack(self._data[rows.start : rows.stop])
        self.store.write(rows, {"images": images})
        self._ranges.add(rows)
        return images
