"""The JSON file that says what a folder's work is, and refusing to go on under other settings."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from jaxpure.errors import InputError
from jaxpure.inputs.probes import probes_agree
from jaxpure.inputs.user_functions import Opened, UserFunction, identity_of
from jaxpure.protocols import Role
from jaxpure.runs.warnings import Caution
from jaxpure.storage import files

_SETTINGS_ADDED_LATER = {"deterministic": False, "quantize": False}
"""What the work in a folder that lacks them was done under."""
_INPUTS_ADDED_LATER: dict[str, dict[str, Any]] = {"data": {"channels": 3}}
_FREE_TO_CHANGE = (
    "score",
    "classifier",
    "data",
    "labels",
    "mean",
    "std",
    "image_size",
    "ema",
    "schedule",
    "prediction",
    "in_torch",
    "batch",
    "preview",
)
"""Hashes and probes stand for the sources, so a moved file is the same file. The rest changes no record."""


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
    if key.endswith("probe"):  # A folder from before there were probes has none.
        if stored and wanted and not probes_agree(stored, wanted):
            return f"the {key.removesuffix(' probe')} gives other outputs than it did there"
        return None
    return None if stored == wanted else f"{key} is {stored} there and {wanted} now"


def refuse_changes(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue a folder's work under other settings, naming each difference."""
    wanted = dict.fromkeys(stored) | json.loads(json.dumps(wanted))
    if changes := [change for key, value in wanted.items() if (change := _change(key, stored.get(key), value))]:
        raise InputError(f"{folder} was started with other settings: {'; '.join(changes)}. Choose another --out.")


def identities(models: Mapping[str, Opened], size: int) -> dict[str, dict[str, Any]]:
    """Those of the "score" and the "classifier", for images of that size."""
    return {role: identity_of(model, cast(Role, role), size) for role, model in models.items()}


def origins_of(models: Mapping[str, Opened]) -> dict[str, dict[str, Any]]:
    """Where each model that was read from a file or the hub came from."""
    return {name: model.origin for name, model in models.items() if not isinstance(model, UserFunction)}


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """What `run.json` says of a study or an evaluation. `inputs` holds the identity of each model and of the data.

    `added_later` has, by input, the values of keys that a stored identity may lack. `unused` has the settings that do
    nothing in this call, with the values that it was given. `implied` and an evaluation's
    `default_attack` are explained in `upgrades.py`.
    """

    settings: dict[str, Any]
    precision: dict[str, str]
    chosen_kernels: Mapping[str, Sequence[str]]
    inputs: dict[str, dict[str, Any]]
    origins: dict[str, dict[str, Any]]
    environment: dict[str, Any]
    also_free_to_change: tuple[str, ...] = ()
    added_later: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    unused: dict[str, Any] = dataclasses.field(default_factory=dict)
    cautions: Sequence[Caution] = ()
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    default_attack: str | None = None

    def _fixed(self, settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """What may not change while a run goes on. Image counts may: they only say how far to go."""
        free = (*_FREE_TO_CHANGE, *self.also_free_to_change)
        fixed = {key: value for key, value in settings.items() if key not in free and not key.endswith("images")}
        for name, identity in inputs.items():
            fixed |= {f"{name} {key}": value[:12] if key == "sha256" else value for key, value in identity.items()}
        return fixed

    def continuing(self, folder: Path, stored: Mapping[str, Any] | None) -> "RunDescription":
        """Refuse to differ from the `stored` description, and keep describing the inputs that only it names."""
        if stored is None:
            return self
        in_both = [name for name in self.inputs if name in stored["inputs"]]
        added_later = _INPUTS_ADDED_LATER | self.added_later
        stored_inputs = {name: added_later.get(name, {}) | stored["inputs"][name] for name in in_both}
        settings_added_later = {key: value for key, value in _SETTINGS_ADDED_LATER.items() if key in self.settings}
        before = self._fixed(settings_added_later | stored["settings"], stored_inputs)
        # The folder's earlier work may have used what this call does not.
        settings = self.settings | {key: stored["settings"].get(key) for key in self.unused if key in self.settings}
        refuse_changes(folder, before, self._fixed(settings, {name: self.inputs[name] for name in in_both}))
        inputs, origins = stored["inputs"] | self.inputs, stored.get("origins", {}) | self.origins
        return dataclasses.replace(self, settings=settings, inputs=inputs, origins=origins)

    def as_json(self) -> dict[str, Any]:
        """Under the file's keys."""
        own = {"settings": self.settings, "precision": self.precision, "inputs": self.inputs, "origins": self.origins}
        remarks = {"unused": self.unused, "warnings": [caution._asdict() for caution in self.cautions]}
        began_under = {"implied": self.implied, "default_attack": self.default_attack}
        began_under = {key: value for key, value in began_under.items() if value}
        return own | remarks | self.environment | {"chosen_kernels": self.chosen_kernels} | began_under
