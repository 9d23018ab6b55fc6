"""A purifier, attack, model or data set as the user gave it, parsed once."""

import dataclasses
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError

_IMPORT_PATH = re.compile(r"(?:[A-Za-z_][\w.]+|[^=]+\.py):[A-Za-z_][\w.]*")


def is_import_path(name: str) -> bool:
    """Whether the name has the form "package.module:name" or "file.py:name"."""
    return bool(_IMPORT_PATH.fullmatch(name))


def refuse_missing_code(path: str) -> None:
    """Refuse an import path whose file or package does not exist. Nothing is imported, so no code of theirs runs."""
    module = path.rpartition(":")[0]
    if module.endswith(".py"):
        if not Path(module).expanduser().is_file():
            raise InputError(f"There is no file {module}.")
        return
    package = module.partition(".")[0]
    is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    if not (package in sys.modules or is_here or importlib.util.find_spec(package)):
        raise InputError(f"Cannot import {path}: No module named {package!r}.")


@dataclasses.dataclass(frozen=True)
class Named:
    """Tables, messages and run folders use the `label`. The `source` is a name, a path or a caller's object."""

    label: str
    source: Any = dataclasses.field(compare=False, repr=False)
    options: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Named":
        """Read "name:key=value:key=value"."""
        name, *pairs = re.split(r":(?=\s*[\w-]+\s*=)", text.strip())
        options = {key.strip().lower(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
        if len(options) < len(pairs):
            raise InputError(f"{text} gives an option twice.")
        return cls(text, name, options)

    def __str__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        """The label without its options."""
        return self.source if isinstance(self.source, str) else self.label.partition(":")[0]

    @property
    def is_code(self) -> bool:
        """Whether the source is a caller's object or an import path."""
        return not isinstance(self.source, str) or is_import_path(self.source)

    def with_option(self, key: str, value: object) -> "Named":
        """The same source with one more option, which the label shows."""
        return Named(f"{self.label}:{key}={value}", self.source, self.options | {key: str(value)})

    def label_without(self, option: str) -> str:
        """The label that this row shares with the rows that differ from it in that option alone."""
        return ":".join([self.name, *(f"{key}={value}" for key, value in self.options.items() if key != option)])
