"""The JSON file that says what a folder's work is, and refusing to go on under other settings."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure import files
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.user_functions import UserFunction
from jaxpure.errors import InputError

_FREE_TO_CHANGE = ("score", "classifier", "data", "mean", "std", "image_size", "batch", "preview")
"""Hashes stand for the sources, so a moved file is the same file. The rest changes no record."""


def read_description(path: Path, newest_format: int, kind: str) -> dict[str, Any] | None:
    """The file's content, or None if its folder is new or empty. A folder that holds other things is refused."""
    if path.is_file():
        return files.read_json(path, newest_format)
    if path.parent.is_file() or files.visible(path.parent):
        raise InputError(f"{path.parent} is not empty and is not a {kind} folder (it has no {path.name}).")
    return None


def refuse_changes(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue a folder's work under other settings, naming each difference."""
    wanted = dict.fromkeys(stored) | json.loads(json.dumps(wanted))
    changes = [
        f"{key} is {stored.get(key)} there and {value} now" for key, value in wanted.items() if stored.get(key) != value
    ]
    if changes:
        raise InputError(f"{folder} was started with other settings: {'; '.join(changes)}. Choose another --out.")


def origins_of(models: Mapping[str, Model | UserFunction]) -> dict[str, dict[str, Any]]:
    """Where each model that was read from a file came from."""
    return {name: model.origin for name, model in models.items() if isinstance(model, Model)}


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """What `run.json` says of a study or an evaluation. `inputs` holds the identity of each model and of the data.

    `added_later` has, by input, the values of keys that a stored identity may lack.
    """

    settings: dict[str, Any]
    precision: dict[str, str]
    inputs: dict[str, dict[str, Any]]
    origins: dict[str, dict[str, Any]]
    environment: dict[str, Any]
    also_free_to_change: tuple[str, ...] = ()
    added_later: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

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
        stored_inputs = {name: self.added_later.get(name, {}) | stored["inputs"][name] for name in in_both}
        before = self._fixed(stored["settings"], stored_inputs)
        refuse_changes(folder, before, self._fixed(self.settings, {name: self.inputs[name] for name in in_both}))
        inputs, origins = stored["inputs"] | self.inputs, stored.get("origins", {}) | self.origins
        return dataclasses.replace(self, inputs=inputs, origins=origins)

    def as_json(self) -> dict[str, Any]:
        """Under the file's keys."""
        own = {"settings": self.settings, "precision": self.precision, "inputs": self.inputs, "origins": self.origins}
        return own | self.environment
