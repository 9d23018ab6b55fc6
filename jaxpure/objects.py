"""Objects in place of paths. For the length of a Python call each has a name, which the loaders look up first.

Settings thus stay text, which a run folder can store.
"""

import contextlib
import contextvars
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxpure.errors import InputError

_named: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar("named", default=None)


@contextlib.contextmanager
def named(objects: Mapping[str, Any]) -> Iterator[None]:
    """Let those names stand for those objects."""
    before = _named.set(objects)
    try:
        yield
    finally:
        _named.reset(before)


def under(name: str) -> Any:
    """The object of that name, or None."""
    return (_named.get() or {}).get(name)


def _own_name(key: str, thing: Any, taken: Collection[str]) -> str:
    """A function's or a class's, unless that could be mistaken."""
    name = getattr(getattr(thing, "func", thing), "__name__", "")
    name = name if name.isidentifier() else key
    return f"own-{name}" if name.lower() in taken else name


def with_names(
    keywords: Mapping[str, Any], *, singles: Collection[str] = (), lists: Collection[str] = (), taken: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords with text in place of paths and objects, and the objects by that text.

    Each of the `singles` may be an object. Each of the `lists` may be one, a list with some, or a mapping from names.
    The `taken` names are ours.
    """
    objects: dict[str, Any] = {}

    def as_text(thing: Any, name: str) -> str:
        if isinstance(thing, str | os.PathLike):
            return os.fspath(thing)
        if re.search("[,:=]", name) or name != name.strip() or name.lower() in taken:
            raise InputError(f"The name {name!r} is one of ours, or has a comma, colon, equals sign or outer space.")
        if objects.setdefault(name, thing) is not thing:
            raise InputError(f"Two objects are called {name}. Give them in a mapping, each under a name of its own.")
        return name

    def replaced(key: str, value: Any) -> Any:
        if value is None or not (key in singles or key in lists):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        if key in singles:
            return as_text(value, f"<{key}>")
        if isinstance(value, Mapping):
            for name in (
                name for name, thing in value.items() if thing is None or isinstance(thing, str | os.PathLike)
            ):
                raise InputError(f"A mapping gives names to objects, and {key} {name!r} is none. Use a list for it.")
            return [as_text(thing, name) for name, thing in value.items()]
        things = value if isinstance(value, list | tuple | set) else [value]
        return [as_text(thing, _own_name(key, thing, taken)) for thing in things]

    return {key: replaced(key, value) for key, value in keywords.items()}, objects
