"""Which classifiers and purifiers of several folders are the same, and what the tables call them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxpure.errors import InputError
from jaxpure.inputs.probes import probes_agree
from jaxpure.names import options_in, short_name
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.report.joining.folders import StoredRun
from jaxpure.settings import as_text, declared

Identity = Mapping[str, Any]
_NO_OPTIONS = ("method", "sha256", "architecture", "probe", "gradient probe")
_UNNAMED = ("<classifier>", "purifier")
"""What a Python call stores for an object that has no name."""


def _same_identity(first: Identity, second: Identity) -> bool:
    """Whether two stored identities agree. The name of a user's function counts only where a probe is missing."""
    probes = {key for key in first.keys() & second.keys() if key.endswith("probe")}
    others = {key for key in first.keys() | second.keys() if not key.endswith("probe")}
    others -= {"architecture"} if probes else set()
    are_equal = all(first.get(key) == second.get(key) for key in others)
    return are_equal and all(probes_agree(first[key], second[key]) for key in probes)


@dataclasses.dataclass(frozen=True, eq=False)
class StoredModel:
    """A classifier or a purifier as one folder describes it. `source` is its name without the user's label.

    A purifier has the identity of its `score` model if it uses one, and the size of its `ensemble`.
    """

    run: StoredRun
    name: str
    source: str
    has_label: bool
    identity: Identity
    score: Identity | None = None
    ensemble: int = 1

    @classmethod
    def classifier_of(cls, run: StoredRun) -> "StoredModel":
        """The folder's classifier."""
        given, own = run.settings["classifier"], run.description.get("labels", {}).get("classifier", {})
        identity = run.description["inputs"]["classifier"]
        return cls(run, own.get("label", given), own.get("source", given), bool(own), identity)

    @classmethod
    def purifier_of(cls, run: StoredRun, label: str) -> "StoredModel":
        """The folder's purifier of that label."""
        inputs, own = run.description["inputs"], run.description.get("labels", {}).get(f"purifier {label}", {})
        identity = inputs.get(f"purifier {label}", {})
        if kind := PURIFIERS.get(identity.get("method", "")):
            takes_score = kind(**{key: identity[key] for key in declared(kind) if key in identity}).diffuses
        else:
            takes_score = (run.records["evaluate_cost"].query("purifier == @label").defence_calls != 0).any()
        is_random = run.records["evaluate"].query("purifier == @label").random.any()
        score, ensemble = inputs.get("score") if takes_score else None, run.settings["ensemble"] if is_random else 1
        return cls(run, label, own.get("source", label), bool(own), identity, score, ensemble)

    @property
    def method(self) -> str | None:
        """The name of a built-in purifier."""
        return self.identity.get("method")

    @property
    def options(self) -> dict[str, Any]:
        """A purifier's options, with the size of its ensemble."""
        own = {key.removeprefix("option "): value for key, value in self.identity.items() if key not in _NO_OPTIONS}
        return own | {"ensemble": self.ensemble}

    def has_same_score(self, other: "StoredModel") -> bool:
        """Whether the two use the same score model. This is also true if either uses no score model."""
        return not (self.score and other.score) or _same_identity(self.score, other.score)

    def is_same_model(self, other: "StoredModel") -> bool:
        """Whether the two compute the same function. Two names in one folder, or two labels, count as different."""
        if self.name != other.name and (self.run is other.run or (self.has_label and other.has_label)):
            return False
        return _same_identity(self.identity, other.identity)

    def is_same_purifier(self, other: "StoredModel") -> bool:
        """`is_same_model`, for purifiers. Mild purifiers can have similar probes, so user code must match by name."""
        has_one_name = self.method or self.name == other.name or short_name(self.source) == short_name(other.source)
        is_alike = self.ensemble == other.ensemble and self.has_same_score(other)
        return bool(has_one_name) and is_alike and self.is_same_model(other)


Group = list[StoredModel]
"""One model, as each of its folders describes it. The first has a label, if any has."""


def _grouped(models: Sequence[StoredModel], is_same: Callable[[StoredModel, StoredModel], bool]) -> list[Group]:
    groups: list[Group] = []
    for model in models:
        fitting = [group for group in groups if all(is_same(model, other) for other in group)]
        if fitting:
            max(fitting, key=lambda group: group[0].name == model.name).append(model)
        else:
            groups.append([model])
    return [sorted(group, key=lambda model: not model.has_label) for group in groups]


def _with_differing_options(model: StoredModel, namesakes: Sequence[StoredModel]) -> str:
    """The purifier's name, with the options in which it differs from other purifiers of that name."""
    alike = [other for other in namesakes if (other.name, other.source) == (model.name, model.source)]
    shown = {
        key: value
        for key, value in model.options.items()
        if key not in options_in(model.name) and any(other.options.get(key) != value for other in alike)
    }
    if not all(map(model.has_same_score, alike)):
        shown["score"] = short_name(model.run.settings["score"])
    return ":".join([model.name, *(f"{key}={as_text(value)}" for key, value in shown.items())])


def _told_apart(
    kind: str, groups: Sequence[Group], names: Sequence[str], clash: Callable[[Group, Group], bool]
) -> dict[StoredModel, str]:
    """The name of each model. Where two that `clash` have one name, their folders' labels go after it."""
    final = list(names)
    for (i, first), (j, second) in itertools.combinations(enumerate(groups), 2):
        if names[i] != names[j] or not clash(first, second):
            continue
        runs = first[0].run, second[0].run
        if not (names[i] in _UNNAMED or any(run.label for run in runs)):
            raise InputError(
                f"{runs[0].path} and {runs[1].path} disagree: each has a {kind} called {names[i]}, but the two have "
                "different weights, options or outputs. To show both, label the folders, as in "
                f'"first={runs[0].path}".'
            )
        final[i], final[j] = (f"{names[i]} ({run.name})" for run in runs)
    return {model: name for group, name in zip(groups, final, strict=True) for model in group}


def name_classifiers(classifiers: Sequence[StoredModel]) -> dict[StoredModel, str]:
    """Name each classifier, so that different classifiers have different names."""
    groups = _grouped(classifiers, StoredModel.is_same_model)
    return _told_apart("classifier", groups, [group[0].name for group in groups], lambda first, second: True)


def name_purifiers(purifiers: Sequence[StoredModel], classifiers: Mapping[StoredRun, str]) -> dict[StoredModel, str]:
    """Name each purifier, so that different purifiers in front of the same classifier have different names."""
    groups = _grouped(purifiers, StoredModel.is_same_purifier)
    firsts = [group[0] for group in groups]

    def share_a_classifier(first: Group, second: Group) -> bool:
        return bool({classifiers[model.run] for model in first} & {classifiers[model.run] for model in second})

    names = [_with_differing_options(model, firsts) for model in firsts]
    return _told_apart("purifier", groups, names, share_a_classifier)
