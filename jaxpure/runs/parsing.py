"""From TOML files and flags to a `Study`."""

import dataclasses
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError, choose
from jaxpure.runs.study import EXPERIMENTS, Study

MAX_BYTES = 2**20
STUDIES = Path(__file__).parent.parent / "assets" / "studies"
_SHARED_KEYS = ("images", "horizons")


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
        return _build(kind, _table(key, value, kind), f"{key}.")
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
        if not found.is_integer() and not key.endswith("horizons"):  # Horizons have a better message of their own.
            raise InputError(f"{key} must be a whole number, not {value}.")
        return int(found) if found.is_integer() else found
    if not isinstance(value, kind):
        raise InputError(f"{key} must be {'true or false' if kind is bool else 'text in quotes'}, not {value!r}.")
    return value


def _table(name: str, table: Any, kind: Any, extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """The table under its proper keys, which may be typed in any letter case and with hyphens."""
    if not isinstance(table, Mapping):
        hint = " A list of horizons is called 'horizons'." if name == "horizon" else ""
        raise InputError(f"{name} must be a section, [{name}], not {table!r}.{hint}")
    accepted = [*typing.get_type_hints(kind), *extra]
    proper = {choose(f"{name} key", key.replace("-", "_"), accepted): value for key, value in table.items()}
    if len(proper) < len(table):
        raise InputError(f"A {name} key is given twice, in different spellings: {', '.join(table)}.")
    return proper


def _build(kind: Any, table: Mapping[str, Any], prefix: str = "") -> Any:
    hints = typing.get_type_hints(kind)
    return kind(**{key: convert(prefix + key, value, hints[key]) for key, value in table.items()})


def parse_study(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> Study:
    """Build a study from a file's tables and from flags, which win.

    An override's key is dotted, as "injection.epsilons", and is passed over when its value is None. `images`
    and `horizons` at the top stand for every experiment.
    """
    table = _table("study", content, Study, _SHARED_KEYS)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    shared = {key: table.pop(key) for key in _SHARED_KEYS if key in table}
    forced = {key: overrides.pop(key) for key in _SHARED_KEYS if key in overrides}
    table.setdefault("attack", {})
    for name, kind in typing.get_type_hints(Study).items():
        if name in table and name in ("attack", *EXPERIMENTS):
            section = _table(name, table[name], (typing.get_args(kind) or (kind,))[0])
            table[name] = section if name == "attack" else shared | section | forced
    for key, value in overrides.items():
        name, _, inner = key.partition(".")
        if inner and name not in table:
            raise InputError(f"{inner} is a setting of the {name} experiment, which this study does not run.")
        table[name] = table[name] | {inner: value} if inner else value
    return _build(Study, table)


def read_study(source: str) -> dict[str, Any]:
    """The tables of a TOML file or of a study that ships with the package."""
    named = {path.stem: path for path in sorted(STUDIES.glob("*.toml"))}
    path = named.get(source.lower(), Path(source).expanduser())
    if not path.is_file():
        raise InputError(f"{source} is no study file or named study ({', '.join(named)}).")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES // 2**20} MiB, the limit for a study file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{source} is not valid TOML: {error}. Fractions need quotes ("8/255"), and Windows paths single quotes.'
        ) from None
