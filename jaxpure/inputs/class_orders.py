"""The ways to number a source's classes for a classifier: by name, in the source's order, or as torchvision does."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.inputs.class_names import Aliases, class_names, usual_classes
from jaxpure.inputs.user_functions import Opened

Numbering = dict[int, int]
"""The classifier's class for each label of the source."""

_SYNSET = re.compile(r"\bn\d{8}\b")


def _plain(name: str) -> str:
    """Normalise a name by removing letter case and punctuation. A name that contains a synset becomes that synset."""
    words = " ".join(re.findall(r"[^\W_]+", name.casefold()))
    return synset[0] if (synset := _SYNSET.search(words)) else words


def _matches(names: Sequence[str], classes: Aliases) -> Numbering:
    """Map each name that matches exactly one class to that class. First names have priority over synonyms."""
    by_first, by_any = collections.defaultdict(set), collections.defaultdict(set)
    for number, aliases in enumerate(classes):
        by_first[_plain(aliases[0])].add(number)
        for alias in aliases:
            by_any[_plain(alias)].add(number)
    found = {label: by_first[_plain(name)] or by_any[_plain(name)] for label, name in enumerate(names)}
    return {label: min(numbers) for label, numbers in found.items() if len(numbers) == 1}


def _lacking(source: Dataset, order: str | None) -> InputError:
    lacks = "one folder for each class" if order == "torchvision" else "class names that all match the classifier's"
    return InputError(f"--class-order {order} needs {lacks}, which {source.name} does not have.")


def check_class_order(source: Dataset, stated: str | None) -> None:
    """Refuse a class order that cannot apply to this source, whatever the classifier."""
    if (stated == "torchvision" and not source.class_folders) or (stated == "names" and not source.class_names):
        raise _lacking(source, stated)


@dataclasses.dataclass(frozen=True)
class ClassOrders:
    """The possible `numberings` of a source's classes, keyed by the value of --class-order that selects each.

    `doubt` says why the source's own order cannot be the default, if its names could not all be matched.
    """

    source: Dataset
    numberings: dict[str, Numbering]
    doubt: str | None = None

    @classmethod
    def of(cls, source: Dataset, classifier: Opened, classes: int) -> "ClassOrders":
        """Match the source's class names to the classifier's own, or else to those of the common data set."""
        names, folders = source.class_names or (), source.class_folders or {}
        labels = range(len(names)) if names else sorted(folders)
        numberings = {"natural": {label: label for label in labels}}
        if folders:
            ranks = {name: rank for rank, name in enumerate(sorted(folders.values()))}
            numberings["torchvision"] = {label: ranks[name] for label, name in folders.items()}
        if all(name.isdecimal() for name in names):
            return cls(source, numberings)

        by_own_names = _matches(names, [(name,) for name in (class_names(classifier) or ())[:classes]])
        matched = by_own_names
        if len(matched) < len(names) and len(by_usual_names := _matches(names, usual_classes(classes))) > len(matched):
            # The classifier's own names may show that its classes are not those of the usual data set.
            matched = by_usual_names if by_own_names.items() <= by_usual_names.items() else matched
        if len(matched) == len(names):
            return cls(source, {"names": matched, **numberings})
        unknown = next(name for label, name in enumerate(names) if label not in matched)
        doubt = (
            f"{source.name} has the class {unknown!r}, which does not match exactly one class of {classifier.source}"
        )
        if len(names) != classes:
            counts = f"The data has {len(names):,} classes and the classifier has {classes:,}"
            return cls(source, numberings, f"{doubt}. {counts}")
        if any(label != number for label, number in by_own_names.items()):
            return cls(source, numberings, f"{doubt}. The other classes are in a different order from the classifier's")
        return cls(source, numberings)

    def chosen(self, stated: str | None) -> str:
        """Return the `stated` order. By default, classes are matched by name if all their names are known."""
        if stated is None and self.doubt:
            raise InputError(
                f"{self.doubt}. Rename each class to the classifier's number for it. Or, if the classifier numbers "
                "these classes from 0 in sorted order, give --class-order natural or --class-order torchvision."
            )
        if stated not in (None, *self.numberings):
            raise _lacking(self.source, stated)
        return stated or next(iter(self.numberings))

    def labels(self, order: str) -> Int[np.ndarray, " n"]:
        """The labels of the whole source in that order."""
        numbering, own = self.numberings[order], self.source.require_labels()
        return np.array([numbering.get(label, label) for label in own.tolist()], np.int32)

    def numbered(self, order: str) -> Dataset:
        """The source with its labels in that order. A class that the source lacks is named by its number."""
        numbering, names = self.numberings[order], self.source.class_names
        if all(label == number for label, number in numbering.items()):
            return self.source
        by_number = {number: names[label] for label, number in numbering.items()} if names else {}
        renamed = tuple(by_number.get(number, f"class {number}") for number in range(max(by_number, default=-1) + 1))
        return dataclasses.replace(self.source, labels=self.labels(order), class_names=renamed or None)
