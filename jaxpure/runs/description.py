"""The JSON file that says what a folder's work is, and refusing to go on under other settings."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.assumptions import describe_assumptions
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.settings import Overrides
from jaxpure.errors import InputError
from jaxpure.inputs.environment import environment
from jaxpure.inputs.opening import Inputs
from jaxpure.inputs.probes import probes_agree
from jaxpure.inputs.user_functions import UserFunction
from jaxpure.runs.older_formats import comparable_identity, digest_as_begun
from jaxpure.runs.warnings import TableWarning
from jaxpure.settings import declared
from jaxpure.storage import files

_FREE_TO_CHANGE = {
    *("score", "classifier", "data", "labels", "label_column", "first_label", "class_order"),
    *("in_torch", "batch", "preview"),
    *declared(Overrides),
}
"""Hashes and probes stand for the sources, so a moved file is the same file. The other settings change no record."""


def _spare(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def write_description(path: Path, content: Mapping[str, Any]) -> None:
    """Write the file, and a hidden spare that stands in if it is lost."""
    files.write_json(path, content)
    files.write_json(_spare(path), content)


def is_lost(path: Path) -> bool:
    """Whether neither the file nor its spare can be read."""
    return _readable(path) is None


def _readable(path: Path) -> Path | None:
    """A spare that is alone in an emptied folder describes nothing."""
    for copy in (path, _spare(path)) if files.visible(path.parent) else ():
        with contextlib.suppress(InputError, FileNotFoundError):
            files.read_json(copy)
            return copy
    return None


def read_description(path: Path, newest_format: int, kind: str) -> dict[str, Any] | None:
    """The file's content, or None if its folder is new or empty. A folder that holds other things is refused."""
    if (copy := _readable(path)) or path.is_file():
        return files.read_json(copy or path, newest_format)
    if path.parent.is_file() or files.visible(path.parent):
        raise InputError(f"{path.parent} is not empty and is not a {kind} folder (it has no {path.name}).")
    return None


def _change(key: str, stored: Any, wanted: Any) -> str | None:
    if not key.endswith(" probe"):
        return None if stored == wanted else f"{key} is {stored} there and {wanted} now"
    if not stored or (wanted and probes_agree(stored, wanted)):
        return None
    if key.endswith(" gradient probe"):
        return f"the {key.removesuffix(' gradient probe')} has another gradient than it did there"
    return f"the {key.removesuffix(' probe')} gives other outputs than it did there"


def refuse_changes(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue a folder's work under other settings, naming each difference."""
    wanted = dict.fromkeys(stored) | json.loads(json.dumps(wanted))
    if changes := [change for key, value in wanted.items() if (change := _change(key, stored.get(key), value))]:
        raise InputError(f"{folder} was started with other settings: {'; '.join(changes)}. Choose another --out.")


def _fixed_settings(settings: Mapping[str, Any], also_free: Collection[str]) -> dict[str, Any]:
    """The settings that may not change while a run goes on. Image counts may: they only say how far to go."""
    free = {*_FREE_TO_CHANGE, *also_free}
    return {key: value for key, value in settings.items() if key not in free and not key.endswith("images")}


def refuse_other_settings(
    folder: Path, stored: Mapping[str, Any] | None, settings: Mapping[str, Any], passed_over: Collection[str]
) -> None:
    """The part of `RunDescription.continuing` that needs no model.

    The settings that are `passed_over` are free to change, or may turn out to be unused, as the precision may.
    """
    if stored:
        free = ("precision", *passed_over)
        refuse_changes(folder, _fixed_settings(stored["settings"], free), _fixed_settings(settings, free))


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """What `run.json` says of a run. `identities` has an entry for each model, purifier and attack, and for the data.

    `unused` has the settings that do nothing in this call, with their values. `attacks` has the function behind each
    identity that is of a user's attack. `labels` has the `label` and the `source` of each identity that the user has
    given a label.
    """

    settings: dict[str, Any]
    inputs: Inputs
    identities: dict[str, dict[str, Any]]
    unused: dict[str, Any]
    also_free_to_change: Collection[str] = ()
    warnings: Sequence[TableWarning] = ()
    attacks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    labels: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    default_attack: str | None = None
    earlier_origins: dict[str, Any] = dataclasses.field(default_factory=dict)
    earlier_input_warnings: Sequence[str] = ()

    @functools.cached_property
    def environment(self) -> dict[str, Any]:
        """The versions, devices and kernels in use."""
        return environment((self.inputs.scores, self.inputs.logits, self.inputs.purifiers))

    def _fixed(self, settings: Mapping[str, Any], identities: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The values that may not change while a run goes on."""
        fixed = _fixed_settings(settings, self.also_free_to_change)
        for name, own in identities.items():
            fixed |= {f"{name} {key}": value[:12] if key.endswith("sha256") else value for key, value in own.items()}
        return fixed

    def continuing(self, folder: Path, stored: Mapping[str, Any] | None) -> "RunDescription":
        """Refuse to differ from the `stored` description, and keep describing the inputs that only it names."""
        if stored is None:
            return self
        identities = dict(self.identities)
        if "classifier" not in self.inputs.models and "classifier" not in stored["inputs"]:
            digest = digest_as_begun(self.inputs.source, stored["inputs"]["data"]["sha256"])
            identities["data"] = identities["data"] | {"sha256": digest}
        now = {name: identity for name, identity in identities.items() if name in stored["inputs"]}
        before = {name: comparable_identity(stored["inputs"][name], now[name], self.attacks.get(name)) for name in now}
        # The folder's earlier work may have used a setting that this call does not.
        settings = self.settings | {key: stored["settings"].get(key) for key in self.unused if key in self.settings}
        refuse_changes(folder, self._fixed(stored["settings"], before), self._fixed(settings, now))
        return dataclasses.replace(
            self,
            settings=settings,
            identities=stored["inputs"] | identities,
            labels={**stored.get("labels", {}), **self.labels},
            earlier_origins=stored.get("origins", {}),
            earlier_input_warnings=stored.get("input_warnings", ()),
        )

    def as_json(self) -> dict[str, Any]:
        """The description under the keys of `run.json`."""
        origins = {
            role: model.origin for role, model in self.inputs.models.items() if not isinstance(model, UserFunction)
        }
        for role, model in self.inputs.models.items():
            if isinstance(model, Model) and model.assumed:
                origins[role] = model.origin | {"assumed": describe_assumptions(model)}
        of_evaluations = {"default_attack": self.default_attack, "labels": self.labels}
        return {
            "settings": self.settings,
            "precision": self.inputs.precisions,
            "inputs": self.identities,
            "image_sides": self.inputs.data.sides,
            "origins": self.earlier_origins | origins,
            "unused": self.unused,
            "warnings": [warning._asdict() for warning in self.warnings],
            "input_warnings": list(dict.fromkeys([*self.earlier_input_warnings, *self.inputs.warnings])),
            **self.environment,
            "chosen_kernels": self.inputs.kernels,
        } | {key: value for key, value in of_evaluations.items() if value}
