"""Typed settings from TOML values and from the text of flags."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

from jaxpure.errors import InputError, choose


def require(holds: bool, key: str, value: Any, rule: str) -> None:
    """Refuse a setting that breaks its rule."""
    if not holds:
        raise InputError(f"{key} must be {rule}, not {value}.")


def number(key: str, value: Any) -> float:
    """A number, which as text may be a fraction such as 8/255."""
    try:
        if isinstance(value, bool):
            raise TypeError
        top, *bottom = value.split("/", 1) if isinstance(value, str) else (value,)
        return float(top) / float(bottom[0] if bottom else 1)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{key} must be a number such as 0.03 or 8/255, not {value!r}.") from None


def convert(key: str, value: Any, kind: Any) -> Any:
    """A TOML value or a flag's text as the annotated type. Lists may be comma-separated text, or "none"."""
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    if dataclasses.is_dataclass(kind):
        return build(kind, proper_keys(key, value, kind), f"{key}.")
    if typing.get_origin(kind) is tuple:
        if isinstance(value, str):
            value = [] if value.strip().lower() == "none" else value.replace(",", " ").split()
        items = [
            convert(key, item, typing.get_args(kind)[0])
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        return tuple(items if key in ("mean", "std") else sorted(set(items)))
    if kind is float:
        return number(key, value)
    if kind is int:
        found = number(key, value)
        if not found.is_integer() and not key.endswith(
            ("horizon", "horizons")
        ):  # Horizons have a better message of their own.
            raise InputError(f"{key} must be a whole number, not {value}.")
        return int(found) if found.is_integer() else found
    if not isinstance(value, kind):
        raise InputError(f"{key} must be {'true or false' if kind is bool else 'text in quotes'}, not {value!r}.")
    return value


def proper_keys(name: str, table: Any, kind: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """The table under its proper keys, which may be typed in any letter case and with hyphens."""
    if not isinstance(table, Mapping):
        hint = " A list of horizons is called 'horizons'." if name == "horizon" else ""
        raise InputError(f"{name} must be a section, [{name}], not {table!r}.{hint}")
    accepted = [*typing.get_type_hints(kind), *extra]
    proper = {choose(f"{name} key", key.replace("-", "_"), accepted): value for key, value in table.items()}
    if len(proper) < len(table):
        raise InputError(f"A {name} key is given twice, in different spellings: {', '.join(table)}.")
    return proper


def build(kind: Any, table: Mapping[str, Any], prefix: str = "", **ready: Any) -> Any:
    """The dataclass `kind`, from values under its fields' names and from some that are `ready`."""
    hints = typing.get_type_hints(kind)
    return kind(**{key: convert(prefix + key, value, hints[key]) for key, value in table.items()}, **ready)
