"""The rows of a joined table: each is a classifier with a purifier, on some images."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jaxpure.names import short_name
from jaxpure.report.joining.folders import StoredRun
from jaxpure.report.joining.models import StoredModel, name_classifiers, name_purifiers

Images = tuple[tuple[str, int], frozenset[int]]
"""A data set's hash and channels, and the ids of some of its images."""
OTHER_IMAGES = "§"


def image_mark(number: int) -> str:
    """The mark after a name or a result that was measured on different images from most rows."""
    return f" {OTHER_IMAGES}{number}" if number else ""


@dataclasses.dataclass(eq=False)
class Row:
    """A defence, with its `purifiers` as each folder has it. Findings, warnings and figures call it by its `name`."""

    classifier: str
    purifier: str
    purifiers: list[StoredModel]
    data: tuple[str, int]
    ids: list[frozenset[int]]
    """The images in each folder. Of any two such sets, one contains the other."""
    short_classifier: str = ""
    short_purifier: str = ""
    name: str = ""
    image_set: int = 0

    @property
    def images(self) -> Images:
        """All images on which the defence was measured."""
        return self.data, max(self.ids, key=len)

    @property
    def is_bare(self) -> bool:
        """Whether the defence is the classifier alone."""
        return self.purifiers[0].method == "none"


class ImageSets:
    """Numbers for sets of images. The set that most of the `rows` have is 0."""

    def __init__(self, rows: Sequence[Row]) -> None:
        commonest_first = collections.Counter(row.images for row in rows).most_common()
        self.numbers = {images: number for number, (images, _) in enumerate(commonest_first)}

    def number(self, data: tuple[str, int], ids: Iterable[int]) -> int:
        """The number that identifies this set of images. A new set gets the next number."""
        return self.numbers.setdefault((data, frozenset(ids)), len(self.numbers))


def _shortened(names: Iterable[str], labels: set[str]) -> dict[str, str]:
    """Shorten import paths, unless two of them would become equal. Labels stay as they are."""
    short = {name: name if name.startswith(tuple(labels)) else short_name(name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def _name(rows: Sequence[Row], labels: set[str]) -> None:
    classifiers = _shortened((row.classifier for row in rows), labels)
    purifiers = _shortened((row.purifier for row in rows), labels)
    taken: set[str] = set()
    for row in rows:
        row.short_classifier, row.short_purifier = classifiers[row.classifier], purifiers[row.purifier]
        row.name = (
            f"{row.short_classifier} + " * (len(classifiers) > 1) + row.short_purifier + image_mark(row.image_set)
        )
        while row.name in taken:  # A label may itself hold a plus sign.
            row.name += "'"
        taken.add(row.name)


def find_rows(runs: Sequence[StoredRun]) -> tuple[list[Row], ImageSets | None]:
    """The rows of the runs, by classifier, and the numbers of their images. One folder's images are all one set."""
    stored_classifiers = [StoredModel.classifier_of(run) for run in runs]
    classifiers = {model.run: name for model, name in name_classifiers(stored_classifiers).items()}
    ids = {
        StoredModel.purifier_of(run, label): frozenset(own.image)
        for run in runs
        for label, own in run.records["evaluate"].groupby("purifier", sort=False)
    }
    purifiers = name_purifiers(list(ids), classifiers)
    rows: list[Row] = []
    for model, own in ids.items():
        of_data = model.run.description["inputs"]["data"]
        new = Row(classifiers[model.run], purifiers[model], [model], (of_data["sha256"], of_data["channels"]), [own])
        for row in rows:
            is_same_defence = (row.classifier, row.purifier, row.data) == (new.classifier, new.purifier, new.data)
            if is_same_defence and all(own <= other or other <= own for other in row.ids):
                row.purifiers.append(model)
                row.ids.append(own)
                break
        else:
            rows.append(new)
    order = [row.classifier for row in rows]
    rows.sort(key=lambda row: order.index(row.classifier))
    image_sets = ImageSets(rows) if len(runs) > 1 else None
    for row in rows:
        row.image_set = image_sets.number(*row.images) if image_sets else 0
    _name(rows, {model.name for model in (*stored_classifiers, *ids) if model.has_label})
    return rows, image_sets
