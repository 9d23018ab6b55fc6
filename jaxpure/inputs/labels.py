"""Labelling the objects that a Python call gives in place of names and paths."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.settings import Settings, declared


def _default_label(key: str, given: Any, built_in: Collection[str]) -> str:
    """The name of a function or a class, with a prefix if a built-in purifier or attack has the same name."""
    name = getattr(getattr(given, "func", given), "__name__", "")
    name = name if name.isidentifier() else key
    return f"own-{name}" if name.lower() in built_in else name


def _labelled(key: str, value: Any, built_in: Collection[str], *, is_any_text: bool) -> list[Any]:
    """Convert a value to a list of names and labelled objects.

    If the labels may be any text, a mapping is left as it is, for its setting to read.
    """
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
                example = "" if given is None else f", as in {key}=[{given!r}]"
                raise InputError(
                    f"The argument {key} got a dict with {given!r} under the key {label!r}, but a dict can only "
                    f"give names to your own Python objects. Pass built-in names and paths in a list{example}."
                )
            labelled.append("none" if given is None else os.fspath(given))
            continue
        label = _default_label(key, given, built_in) if label is None else label
        if re.search("[,:=]", label) or label != label.strip() or (label.lower() in built_in and given is not None):
            raise InputError(
                f"The argument {key} cannot use the label {label!r}. Choose a label that is not a built-in name, does "
                "not contain a comma, a colon or an equals sign, and does not start or end with a space."
            )
        if objects.setdefault(label, given) is not given:
            raise InputError(
                f"The argument {key} got two objects that are both named {label!r}. Pass them in a dict, with a "
                "different label for each."
            )
        labelled.append(Named(label, given))
    return labelled


def label_objects(keywords: Mapping[str, Any], built_in: Collection[str], kind: type[Settings]) -> dict[str, Any]:
    """Return the keywords with each path converted to a string, and each object wrapped in a `Named`.

    Purifiers, attacks and attacked images may also be given in a list, or in a mapping whose keys are labels. `kind` is
    the settings class that the keywords are for.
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
