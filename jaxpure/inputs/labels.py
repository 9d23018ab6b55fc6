"""Labelling the objects that a Python call gives in place of names and paths."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.settings import Settings, declared


def _default_label(key: str, given: Any, built_in: Collection[str]) -> str:
    """A function's or a class's own name, with a prefix if a built-in method has that name."""
    name = getattr(getattr(given, "func", given), "__name__", "")
    name = name if name.isidentifier() else key
    return f"own-{name}" if name.lower() in built_in else name


def _labelled(key: str, value: Any, built_in: Collection[str], *, is_any_text: bool) -> list[Any]:
    """A list of names, and of objects under labels. A mapping whose labels may be any text is left to its setting."""
    if isinstance(value, Mapping) and is_any_text:
        return [value]
    labelled: list[Any] = []
    objects: dict[str, Any] = {}
    items = value if isinstance(value, list | tuple | set) else [value]
    for label, given in value.items() if isinstance(value, Mapping) else ((None, item) for item in items):
        if isinstance(given, Mapping) and is_any_text:
            labelled.append(given)
            continue
        if isinstance(given, str | os.PathLike) or (given is None and (label is None or key != "purifier")):
            if label is not None:
                raise InputError(f"{key} got a dict with {given!r} under {label!r}. Give names and paths in a list.")
            labelled.append("none" if given is None else os.fspath(given))
            continue
        label = _default_label(key, given, built_in) if label is None else label
        if re.search("[,:=]", label) or label != label.strip() or (label.lower() in built_in and given is not None):
            raise InputError(f"The name {label!r} is one of ours, or has a comma, colon, equals sign or outer space.")
        if objects.setdefault(label, given) is not given:
            raise InputError(f"Two objects are called {label}. Give them in a mapping, each under a name of its own.")
        labelled.append(Named(label, given))
    return labelled


def label_objects(keywords: Mapping[str, Any], built_in: Collection[str], kind: type[Settings]) -> dict[str, Any]:
    """The keywords with text in place of each path, and a `Named` in place of each object.

    Purifiers, attacks and attacked images may also come in a list, or in a mapping from labels. `kind` is the class
    of the settings that the keywords are for.
    """
    with_labels = {name for name, own in declared(kind).items() if own.declaration.may_have_label}

    def converted(key: str, value: Any) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value and os.fspath(value)
        if key in ("purifier", "attack", "attacked"):
            return _labelled(key, value, built_in, is_any_text=key in with_labels)
        if key in with_labels and isinstance(value, Mapping):
            return value
        return Named(f"<{key}>", value) if key in ("score", "classifier", "data") else value

    return {key: converted(key, value) for key, value in keywords.items()}
