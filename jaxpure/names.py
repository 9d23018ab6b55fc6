"""Parsing the names by which a user gives a purifier, an attack, a model or a data set, with their options."""

import dataclasses
import importlib.machinery
import importlib.util
import itertools
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError

_IMPORT_PATH = re.compile(r"(?:[A-Za-z_][\w.]+|[^=]+\.py):[A-Za-z_][\w.]*")
_BEFORE_AN_OPTION = re.compile(r":(?=\s*[\w-]+\s*=)")
_LABEL = r"[^,:=]*="
_NUMBER = r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?:\s*/\s*\d+\.?\d*)?\s*"
_NUMBERS = rf"{_NUMBER}(?:,{_NUMBER})*"
_NAME_OR_FILE = r"\s*[\w.-]*\s*(?:[:,]|$)|[^,=]*\.py:"
_MOST_VARIANTS = 1000
AN_OBJECT = "<object>"
"""The source that a run folder stores for a Python object that the caller gave under a label."""


def is_import_path(name: str) -> bool:
    """Whether the name has the form "package.module:name" or "file.py:name"."""
    return bool(_IMPORT_PATH.fullmatch(name))


def refuse_missing_code(path: str) -> None:
    """Refuse an import path whose file or package does not exist, without importing or running any of its code."""
    module = path.rpartition(":")[0]
    if module.endswith(".py"):
        if not Path(module).expanduser().is_file():
            raise InputError(f"The file {module} does not exist.")
        return
    package = module.partition(".")[0]
    is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    if not (package in sys.modules or is_here or importlib.util.find_spec(package)):
        raise InputError(f"Cannot import {path}: No module named {package!r}.")


def split_names(text: str, *, may_have_labels: bool = False) -> list[str]:
    """Split a list at its commas, except at those within a path and those between the numbers of one option.

    >>> split_names("none, Ours=blur:sigma=0.5,0.7, jpeg", may_have_labels=True)
    ['none', 'Ours=blur:sigma=0.5,0.7', 'jpeg']
    """
    names: list[str] = []
    starts = f"{_NAME_OR_FILE}|{_LABEL}" if may_have_labels else _NAME_OR_FILE
    for piece in re.split(f",(?={starts})", text):
        follows_numbers = names and re.search(rf":[\w\s-]+={_NUMBERS}$", names[-1])
        if follows_numbers and re.fullmatch(_NUMBERS, name_in(piece)):
            names[-1] += f",{piece.strip()}"
        elif piece.strip():
            names.append(piece.strip())
    return names


def name_in(label: str) -> str:
    """Return the label without its options."""
    return _BEFORE_AN_OPTION.split(label)[0]


def options_in(label: str) -> dict[str, str]:
    """Return the options that are written in a label, as text."""
    pairs = (pair.partition("=") for pair in _BEFORE_AN_OPTION.split(label)[1:])
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def without_option(label: str, option: str) -> str:
    """Remove one option from a label. Rows that differ only in that option get the same result."""
    others = (f"{key}={value}" for key, value in options_in(label).items() if key.replace("-", "_") != option)
    return ":".join([name_in(label), *others])


def short_name(name: str) -> str:
    """Shorten a name such as "defences/mine.py:make" to "mine:make"."""
    return re.sub(r"^(?:[^=]*/)?([^/=]*)\.py:", r"\1:", name)


@dataclasses.dataclass(frozen=True)
class Named:
    """A purifier, attack, model or data set with its label and its options.

    The `label` appears in tables, messages and run folders. The `source` is a name, a path or a Python object.
    """

    label: str
    source: Any = dataclasses.field(compare=False, repr=False)
    options: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    own_label: str | None = dataclasses.field(default=None, compare=False)
    """The label that the user chose, if any. `label` is this text, possibly followed by options."""

    @classmethod
    def parse(cls, text: str) -> "Named":
        """Parse text of the form "name:key=value:key=value"."""
        options = options_in(text.strip())
        if len(options) < len(_BEFORE_AN_OPTION.findall(text)):
            raise InputError(f"{text} sets the same option twice. Give each option once.")
        return cls(text, name_in(text.strip()), options)

    @classmethod
    def labelled(cls, label: object, source: Any, *, has_options: bool) -> "Named":
        """Give a name, a path or an object a label of the user's choice, which may be any text."""
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"A label must be a non-empty string, not {label!r}.")
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        if isinstance(source, str) and not source.strip():
            raise InputError(f"The label {label!r} is not followed by a name or a path. Write it as LABEL=NAME.")
        plain = cls.parse(source) if has_options and isinstance(source, str) else cls(label, source)
        return cls(label.strip(), plain.source, plain.options, label.strip())

    @classmethod
    def parse_labelled(cls, text: str, *, has_options: bool) -> "Named":
        """Parse a name or a path that may follow "LABEL=". If the whole text is an existing path, it is not split."""
        if re.match(_LABEL, text) and not os.path.exists(os.path.expanduser(text)):
            label, _, source = text.partition("=")
            return cls.labelled(label, source.strip(), has_options=has_options)
        return cls.parse(text) if has_options else cls(text, text)

    def __str__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        """The name or the path without its options. For a Python object, this is its label without the options."""
        return self.source if isinstance(self.source, str) else self.own_label or name_in(self.label)

    @property
    def unlabelled(self) -> str:
        """The source with its options, as it is written after a label."""
        source = "none" if self.source is None else self.source if isinstance(self.source, str) else AN_OBJECT
        return ":".join([source, *map("=".join, self.options.items())])

    @property
    def text(self) -> str:
        """The text that a run folder stores as a setting: the label, with its source if the user chose the label."""
        return f"{self.own_label}={self.unlabelled}" if self.own_label else self.label

    @property
    def is_code(self) -> bool:
        """Whether the source is a caller's object or an import path."""
        return not isinstance(self.source, str) or is_import_path(self.source)

    def with_option(self, key: str, value: object) -> "Named":
        """Return a copy with one more option, which is also appended to the label."""
        return dataclasses.replace(self, label=f"{self.label}:{key}={value}", options=self.options | {key: str(value)})

    def variants(self) -> list["Named"]:
        """Expand the options that list several numbers into one `Named` for each combination of their values."""
        lists = {
            key: list(dict.fromkeys(value.replace(" ", "").split(",")))
            for key, value in self.options.items()
            if "," in value and re.fullmatch(_NUMBERS, value)
        }
        if not lists:
            return [self]
        if (count := math.prod(map(len, lists.values()))) > _MOST_VARIANTS:
            raise InputError(
                f"The options of {self.name} have {count:,} combinations of values, and the limit is "
                f"{_MOST_VARIANTS:,}. List fewer values."
            )
        variants = []
        for values in itertools.product(*lists.values()):
            options = self.options | dict(zip(lists, values, strict=True))
            shown = [f"{key}={options[key]}" for key in (lists if self.own_label else options)]
            label = ":".join([self.own_label or self.name, *shown])
            variants.append(dataclasses.replace(self, label=label, options=options))
        return variants
