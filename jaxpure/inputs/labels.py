"""Labelling the objects that a Python call gives in place of names and paths."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxpure.errors import InputError
from jaxpure.names import Named


def _default_label(key: str, given: Any, built_in: Collection[str]) -> str:
    """A function's or a class's own name, with a prefix if a built-in method has that name."""
    name = getattr(getattr(given, "func", given), "__name__", "")
    name = name if name.isidentifier() else key
    return f"own-{name}" if name.lower() in built_in else name


def _labelled(key: str, value: Any, built_in: Collection[str]) -> list[str | Named]:
    labelled: list[str | Named] = []
    objects: dict[str, Any] = {}
    items = value if isinstance(value, list | tuple | set) else [value]
    for label, given in value.items() if isinstance(value, Mapping) else ((None, item) for item in items):
        if isinstance(given, str | os.PathLike) or (given is None and (label is None or key != "purifier")):
            if label is not None:
                raise InputError(f"A mapping gives names to objects, and {key} {label!r} is none. Use a list for it.")
            labelled.append("none" if given is None else os.fspath(given))
            continue
        label = _default_label(key, given, built_in) if label is None else label
        if re.search("[,:=]", label) or label != label.strip() or (label.lower() in built_in and given is not None):
            raise InputError(f"The name {label!r} is one of ours, or has a comma, colon, equals sign or outer space.")
        if objects.setdefault(label, given) is not given:
            raise InputError(f"Two objects are called {label}. Give them in a mapping, each under a name of its own.")
        labelled.append(Named(label, given))
    return labelled


def label_objects(keywords: Mapping[str, Any], built_in: Collection[str]) -> dict[str, Any]:
    """The keywords with text in place of each path, and a `Named` in place of each object.

    Purifiers, attacks and attacked images may also come in a list, or in a mapping from labels.
    """

    def converted(key: str, value: Any) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value and os.fspath(value)
        if key in ("purifier", "attack", "attacked"):
            return _labelled(key, value, built_in)
        return Named(f"<{key}>", value) if key in ("score", "classifier", "data") else value

    return {key: converted(key, value) for key, value in keywords.items()}
