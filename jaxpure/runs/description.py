"""The JSON file that describes a folder's work, and the check that a resumed run has the same settings."""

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
"""The settings that may change when a run resumes.

Models and data are identified by hashes and probes, so their files may move. The other settings do not affect any
record.
"""


def _spare(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def write_description(path: Path, content: Mapping[str, Any]) -> None:
    """Write the description, and a hidden backup copy that is read if the description is lost."""
    files.write_json(path, content)
    files.write_json(_spare(path), content)


def is_lost(path: Path) -> bool:
    """Whether neither the description nor its backup copy can be read."""
    return _readable(path) is None


def _readable(path: Path) -> Path | None:
    """Return the description or its backup, whichever can be read. A backup in an emptied folder is ignored."""
    for copy in (path, _spare(path)) if files.visible(path.parent) else ():
        with contextlib.suppress(InputError, FileNotFoundError):
            files.read_json(copy)
            return copy
    return None


def read_description(path: Path, newest_format: int, kind: str) -> dict[str, Any] | None:
    """Read a description, or return None if its folder is new or empty. A folder with other content is refused."""
    if (copy := _readable(path)) or path.is_file():
        return files.read_json(copy or path, newest_format)
    if path.parent.is_file() or files.visible(path.parent):
        raise InputError(
            f"The folder {path.parent} is not empty, and it is not a {kind} folder because it does not contain "
            f"{path.name}. For new work, choose a new or empty --out."
        )
    return None


def _change(key: str, stored: Any, wanted: Any) -> str | None:
    if not key.endswith(" probe"):
        return None if stored == wanted else f"{key} was {stored} and is now {wanted}"
    if not stored or (wanted and probes_agree(stored, wanted)):
        return None
    if key.endswith(" gradient probe"):
        return f"the {key.removesuffix(' gradient probe')} now has a different gradient on fixed test inputs"
    return f"the {key.removesuffix(' probe')} now gives different outputs on fixed test inputs"


def refuse_changes(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to resume a folder's work with different settings. The error names each difference."""
    wanted = dict.fromkeys(stored) | json.loads(json.dumps(wanted))
    if changes := [change for key, value in wanted.items() if (change := _change(key, stored.get(key), value))]:
        raise InputError(
            f"Cannot resume {folder}, because it was started with different settings: {'; '.join(changes)}. Use the "
            "original settings, or choose another --out."
        )


def _fixed_settings(settings: Mapping[str, Any], also_free: Collection[str]) -> dict[str, Any]:
    """The settings that must not change when a run resumes. Numbers of images may change, to extend the run."""
    free = {*_FREE_TO_CHANGE, *also_free}
    return {key: value for key, value in settings.items() if key not in free and not key.endswith("images")}


def refuse_other_settings(
    folder: Path, stored: Mapping[str, Any] | None, settings: Mapping[str, Any], passed_over: Collection[str]
) -> None:
    """Make those checks of `RunDescription.continuing` that do not need a loaded model.

    The settings in `passed_over` are not compared, because they are free to change or may turn out to be unused. The
    precision is not compared either.
    """
    if stored:
        free = ("precision", *passed_over)
        refuse_changes(folder, _fixed_settings(stored["settings"], free), _fixed_settings(settings, free))


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """The content of a run's `run.json`.

    `identities` has an entry for each model, purifier and attack, and for the data. `unused` holds the settings that
    have no effect in this call, with their values. `attacks` maps the identity of each user-defined attack to its
    function. `labels` holds the `label` and the `source` of each identity that the user has labelled.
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
        """The settings and identities that must not change when a run resumes."""
        fixed = _fixed_settings(settings, self.also_free_to_change)
        for name, own in identities.items():
            fixed |= {f"{name} {key}": value[:12] if key.endswith("sha256") else value for key, value in own.items()}
        return fixed

    def continuing(self, folder: Path, stored: Mapping[str, Any] | None) -> "RunDescription":
        """Check this description against the `stored` one, and add the inputs that only the stored one names."""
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
        """Return the description as a dict with the keys of `run.json`."""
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
