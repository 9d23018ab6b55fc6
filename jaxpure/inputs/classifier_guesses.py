"""Testing on the images the settings that a classifier's file does not record: normalisation, size and class order."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.input_warnings import report_misfit, warn_of_input
from jaxpure.inputs.passed_tests import PassRecord
from jaxpure.intervals import mcnemar, wilson
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Logits

Correct = Bool[np.ndarray, " images"]
Labels = Int[np.ndarray, " n"]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

_TESTED_IMAGES = 128
_MOST_PIXELS = 2**26
_LEVEL = 0.05
_FEWEST_GAINED = 5
"""If an alternative corrects fewer images than this, McNemar's one-sided test cannot be significant."""
_NEAR_CHANCE = 0.2
"""An accuracy is near chance if it is at most this fraction of the way from chance to 100%."""
_NONE, _SYMMETRIC = ((0.0,), (1.0,)), ((0.5,), (0.5,))
_USUAL: dict[int, list[Normalisation]] = {
    1: [_NONE, _SYMMETRIC, ((0.1307,), (0.3081,))],  # MNIST
    3: [
        _NONE,
        _SYMMETRIC,
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
        ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),  # CIFAR-10
        ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10, with the mean of the images' deviations
        ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),  # CIFAR-100
    ],
}


def is_near_chance(accuracy: float, chance: float) -> bool:
    """Whether an accuracy is so low that the classifier, or the way that it is called, must be at fault."""
    return accuracy <= chance + _NEAR_CHANCE * (1 - chance)


def _rows_to_test(source: Dataset, among: np.ndarray) -> np.ndarray:
    """A fixed random sample of those rows, since a source may be sorted by class."""
    count = min(_TESTED_IMAGES, max(1, _MOST_PIXELS // source.image_size**2))
    return np.sort(np.random.RandomState(0).permutation(among)[:count])


def _renormalised(x: np.ndarray, own: Normalisation, other: Normalisation) -> np.ndarray:
    """Return the input whose `own` normalisation equals the `other` normalisation of x."""
    return ((x - other[0]) / other[1] * own[1] + own[0]).astype(np.float32)


def _as_flags(normalisation: Normalisation) -> str:
    mean, std = (
        ",".join(f"{value:g}" for value in (values if len(set(values)) > 1 else values[:1])) for values in normalisation
    )
    return f"--mean {mean} --std {std}"


@dataclasses.dataclass(frozen=True)
class ClassifierTest:
    """Tests of a classifier on the images of the whole `source`, which are converted to that many `channels`."""

    name: str
    logits: Logits
    classes: int
    source: Dataset
    channels: int

    def _images(self, rows: np.ndarray) -> Float[np.ndarray, "n h w c"]:
        return self.source[rows].with_channels(self.channels).floats()

    def _is_clearly_better(self, alternative: Correct, own: Correct, labels: Labels) -> bool:
        """Whether the alternative is significantly more accurate, and well above a constant prediction."""
        chance = max(1 / self.classes, np.bincount(labels).max() / len(labels))
        is_higher = alternative.sum() > own.sum() and mcnemar(alternative, own) / 2 < _LEVEL
        return is_higher and not is_near_chance(wilson(alternative).low, chance)

    def contest_labels(self, flags: str, labels: Labels, *, is_stated: bool, must_be_settled: bool = False) -> None:
        """Compare the current labels with the alternative `labels` that the given `flags` would produce.

        If the alternative fits clearly better, raise an error, or only warn if the user stated the current numbering.
        The test uses the images whose two labels differ. With `must_be_settled`, it also warns if neither numbering
        fits clearly better.
        """
        own = self.source.require_labels()
        if (labels == own).all():
            return
        rows = _rows_to_test(self.source, np.flatnonzero(labels != own))
        predicted = predict_all(self.logits, self._images(rows), self.source.ids[rows])
        correct, correct_otherwise = predicted == own[rows], predicted == labels[rows]
        finding = (
            f"{self.name} has an accuracy of {correct.mean():.0%} on {len(rows)} images of {self.source.name} with "
            f"the current numbering of the classes, and of {correct_otherwise.mean():.0%} with {flags}."
        )
        if self._is_clearly_better(correct_otherwise, correct, labels):
            advice = f"Give {flags}, or set that flag explicitly to the value that is correct."
            report_misfit(finding, advice, is_stated=is_stated)
        elif must_be_settled and not self._is_clearly_better(correct, correct_otherwise, own):
            warn_of_input(
                f"{finding} This test does not show which numbering the classifier uses. State it with --class-order."
            )

    def contest_scaling(self, unscaled: Logits) -> None:
        """Raise an error if the images are scaled to a guessed size but the `unscaled` classifier is clearly better."""
        rows = _rows_to_test(self.source, np.arange(len(self.source)))
        x, labels = self._images(rows), self.source.require_labels()[rows]
        try:
            correct_unscaled = predict_all(unscaled, x) == labels
        except InputError:  # The network cannot take these sides.
            return
        correct = predict_all(self.logits, x) == labels
        if self._is_clearly_better(correct_unscaled, correct, labels):
            raise InputError(
                f"{self.name} has an accuracy of {correct.mean():.0%} on {len(rows)} images of {self.source.name} "
                f"when they are scaled to the default size of its architecture, and of {correct_unscaled.mean():.0%} "
                f"with --image-size {self.source.image_size}. The checkpoint does not record the size at which the "
                "classifier was trained, so give that size with --image-size."
            )

    def _predict_in_pieces(self, x: Float[np.ndarray, "n h w c"], piece: int) -> Labels:
        """Predict `piece` images at a time, so that only the program for that batch size is compiled."""
        rows = np.arange(-(-len(x) // piece) * piece).clip(max=len(x) - 1).reshape(-1, piece)
        return np.concatenate([predict_all(self.logits, x[part]) for part in rows])[: len(x)]

    def _better_normalisations(
        self, own: Normalisation, x: Float[np.ndarray, "n h w c"], labels: Labels, correct: Correct
    ) -> Iterator[tuple[float, Normalisation]]:
        """Yield the accuracy and the values of each common normalisation that fits clearly better.

        Most candidates are ruled out on the misclassified images alone.
        """
        if (~correct).sum() < _FEWEST_GAINED:
            return
        others = [other for other in _USUAL[x.shape[3]] if other != own]
        misclassified = np.concatenate([_renormalised(x[~correct], own, other) for other in others])
        gained = self._predict_in_pieces(misclassified, len(x)).reshape(len(others), -1) == labels[~correct]
        for other in itertools.compress(others, gained.sum(1) >= _FEWEST_GAINED):
            correct_otherwise = predict_all(self.logits, _renormalised(x, own, other)) == labels
            if self._is_clearly_better(correct_otherwise, correct, labels):
                yield correct_otherwise.mean(), other

    def contest_normalisation(self, own: Normalisation, *, is_stated: bool) -> None:
        """Raise an error if a common normalisation is clearly better than the `own` one. If that is stated, warn."""
        rows = _rows_to_test(self.source, np.arange(len(self.source)))
        if len(rows) < _FEWEST_GAINED:
            return
        x, labels = self._images(rows), self.source.require_labels()[rows]
        x = np.repeat(x, max(1, len(own[0]) // x.shape[3]), 3)
        better, record = [], PassRecord(("normalisation", own, self.classes), (self.logits, x, labels))
        if record.exists:
            return
        # A user's module may fail in any way on values outside [0, 1]. A failure on its own images stops the run.
        with contextlib.suppress(Exception):
            correct = predict_all(self.logits, x) == labels
            better = list(self._better_normalisations(own, x, labels, correct))
            if not better:
                record.keep()
        if better:
            (accuracy, best), *others = sorted(better, reverse=True)
            finding = (
                f"{self.name} has an accuracy of {correct.mean():.0%} on {len(rows)} images of {self.source.name} "
                f"with {_as_flags(own)}, and of {accuracy:.0%} with {_as_flags(best)}."
            )
            if others:
                alternatives = ", or with ".join(_as_flags(other) for _, other in others)
                finding += f" The accuracy is also significantly higher with {alternatives}."
            advice = (
                "The checkpoint does not record its normalisation, so give the --mean and --std with which the "
                "classifier was trained. Alternatively, give a PyTorch module that normalises its own input, as "
                "--classifier file.py:name."
            )
            report_misfit(finding, advice, is_stated=is_stated)
