"""Declaring a setting once. Its flag, its key in a study file and its keyword in Python follow from the declaration.

    @dataclasses.dataclass(kw_only=True)
    class Example(Settings):
        draws: int = setting(10, "The number of noise samples for each image.", within=Range(1, 10_000))

Neither this module nor one that declares a command's settings imports JAX, so that `--help` is instant.
"""

import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxpure.errors import InputError, choose
from jaxpure.names import Named, split_names

_Settings = TypeVar("_Settings", bound="Settings")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def require(holds: bool, key: str, value: Any, rule: str) -> None:
    """Refuse a setting that breaks its rule."""
    if not holds:
        raise InputError(f"{key} must be {rule}, not {value}.")


def number(key: str, value: Any, expected: str = "a number, such as 0.03 or 8/255") -> float:
    """Convert the value to a number. Text may be a fraction such as 8/255. The error says what was `expected`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        top, *bottom = value.split("/", 1) if isinstance(value, str) else (value,)
        return float(top) / float(bottom[0] if bottom else 1)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{key} must be {expected}, not {value!r}.") from None


def as_text(value: Any) -> str:
    """Format a value as a user would type it."""
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value)) or "none"
    if not isinstance(value, float):
        return str(value)
    in_pixel_steps = 0 < value < 1 and round(value * 255, 9).is_integer() and round(value, 6) != value
    return f"{value * 255:g}/255" if in_pixel_steps else f"{value:g}"


def same_value(first: Any, second: Any) -> bool:
    """Whether two values of a setting are equal. A list of one equals its item, and names ignore letter case."""

    def items(value: Any) -> list[Any]:
        listed = value if isinstance(value, list | tuple) else [value]
        return [item.strip().lower() if isinstance(item, str) else item for item in listed]

    return items(first) == items(second)


def _as_stored(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_stored, value))
    return value.as_stored() if isinstance(value, Settings) else value.text if isinstance(value, Named) else value


@dataclasses.dataclass(frozen=True)
class Range:
    """The finite numbers from `low` to `high`. An open end is not included."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    hint: str = ""

    def __contains__(self, value: float) -> bool:
        at_open_end = (self.open_low and value == self.low) or (self.open_high and value == self.high)
        return self.low <= value <= self.high and math.isfinite(value) and not at_open_end

    def __str__(self) -> str:
        low = f"above {self.low:,}" if self.open_low else f"at least {self.low:,}"
        high = f"below {self.high:,}" if self.open_high else f"at most {self.high:,}"
        if self.high == math.inf:
            bounds = low if self.open_low else f"{self.low:,} or more"
        else:
            bounds = f"{low} and {high}" if self.open_low or self.open_high else f"from {self.low:,} to {self.high:,}"
        return f"{bounds} ({self.hint})" if self.hint else bounds


class Declaration(NamedTuple):
    """What `setting` takes besides the default. The checks apply to each item of a list."""

    help: str
    metavar: str | None = None
    """What the help calls the value, if not what its type suggests."""
    within: Range | None = None
    choices: Collection[str] = ()
    check: Callable[[Any], Any] | None = None
    """A function that refuses a bad number with a message of its own."""
    keep_order: bool = False
    """For a list of numbers that is not a set. Others are sorted, and lose their repeats."""
    may_be_empty: bool = False
    repeatable: bool = False
    """For a list of names that may hold options and paths. Its flag may be given several times."""
    has_options: bool = False
    """For a `Named` value that is written as name:key=value. In a list, an option may list several numbers."""
    may_have_label: bool = False
    """For a `Named` value that may be written as LABEL=name, or as a mapping from its label."""
    other_flag: str | None = None
    example: str | None = None
    """A typical number for error messages, where the default does not give one."""


def setting(default: Any, help: str, **more: Any) -> Any:
    """A field of a `Settings` class. `more` holds the other fields of `Declaration`."""
    return dataclasses.field(default=default, metadata={"declaration": Declaration(help, **more)})


def same_as(kind: type["Settings"], name: str, **changes: Any) -> Any:
    """Declare the same setting as another class has, perhaps with another `default` or `Declaration` field."""
    original = declared(kind)[name]
    return setting(changes.pop("default", original.default), **original.declaration._replace(**changes)._asdict())


@dataclasses.dataclass(frozen=True)
class Setting:
    """A declared setting, with its field's name, type and default."""

    name: str
    annotation: Any
    default: Any
    declaration: Declaration

    @property
    def kind(self) -> Any:
        """The type of a value that is given."""
        return without_none(self.annotation)

    @property
    def is_list(self) -> bool:
        """Whether the setting holds a tuple."""
        return typing.get_origin(self.kind) is tuple

    def _expected_number(self, kind: type) -> str:
        """Describe the number that this setting takes, with an example that it would accept."""
        default = self.default[0] if isinstance(self.default, tuple) and self.default else self.default
        within = self.declaration.within or Range(-math.inf)
        candidates = (default, 10 if kind is int else 0.5, within.high, within.low)
        example = next(each for each in candidates if isinstance(each, int | float) and each in within)
        return f"a {'whole ' * (kind is int)}number, such as {self.declaration.example or as_text(example)}"

    def read(self, value: Any, prefix: str = "") -> Any:
        """Convert and check a flag's text, a TOML value or a Python value. `prefix` names its section in messages."""
        key, declaration = prefix + self.name, self.declaration
        if self.default is None and (value is None or (self.kind is Named and value == "")):
            return None
        if not self.is_list:
            return self._read_item(key, value, self.kind)
        items = [self._read_item(key, item, typing.get_args(self.kind)[0]) for item in self._split(value)]
        if declaration.has_options:
            items = [variant for item in items for variant in item.variants()]
        require(bool(items) or declaration.may_be_empty, key, "an empty list", "a list with at least one value")
        if declaration.keep_order or declaration.repeatable:
            return tuple(items)
        return tuple(sorted(set(items), key=list(declaration.choices).index if declaration.choices else None))

    def _split(self, value: Any) -> list[Any]:
        """The items of a list, which may be comma-separated text, or "none"."""
        is_single = (
            isinstance(value, str | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
        )
        given = [value] if is_single else list(value)
        if self.declaration.repeatable:
            return [name for item in given for name in self._names_in(item)]
        if isinstance(value, str):
            return [] if value.strip().lower() == "none" else re.sub(r"\s*/\s*", "/", value).replace(",", " ").split()
        return given

    def _names_in(self, item: Any) -> list[Any]:
        if isinstance(item, str):
            return split_names(item, may_have_labels=self.declaration.may_have_label)
        return [{label: source} for label, source in item.items()] if isinstance(item, Mapping) else [item]

    def _read_name(self, key: str, value: Any) -> Named:
        has_options, may_have_label = self.declaration.has_options, self.declaration.may_have_label
        if isinstance(value, Named):
            return value
        if may_have_label and isinstance(value, Mapping):
            require(len(value) == 1, key, f"a dict with {len(value)} entries", "a dict with one label and its model")
            ((label, source),) = value.items()
            is_source = source is None or callable(source) or isinstance(source, str | os.PathLike)
            require(is_source, f"The {key} {label!r}", repr(source), "a name, a path or a function")
            return Named.labelled(label, source, has_options=has_options)
        require(isinstance(value, str), key, repr(value), "text in quotes")
        if may_have_label:
            return Named.parse_labelled(value, has_options=has_options)
        return Named.parse(value) if has_options else Named(value, value)

    def _read_item(self, key: str, value: Any, kind: type) -> Any:
        declaration = self.declaration
        if kind is bool:
            value = (
                {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
            )
            require(value in (True, False), key, repr(value), "true or false")
            return bool(value)
        if kind is Named:
            return self._read_name(key, value)
        if kind is str:
            require(isinstance(value, str), key, repr(value), "text in quotes")
            return choose(self.name, value, declaration.choices) if declaration.choices else value
        found = number(key, value, self._expected_number(kind))
        if declaration.check:
            declaration.check(found)
        require(kind is float or found.is_integer(), key, value, "a whole number")
        if declaration.within:
            require(found in declaration.within, key, value, str(declaration.within))
        return kind(found)


def without_none(annotation: Any) -> Any:
    """The type X, from the annotation X or `X | None`."""
    return typing.get_args(annotation)[0] if isinstance(annotation, types.UnionType) else annotation


def declared(kind: type["Settings"]) -> dict[str, Setting]:
    """A class's settings by name, without its sections."""
    annotations = typing.get_type_hints(kind)
    return {
        field.name: Setting(field.name, annotations[field.name], field.default, field.metadata["declaration"])
        for field in dataclasses.fields(kind)
        if "declaration" in field.metadata
    }


@dataclasses.dataclass(kw_only=True)
class Settings:
    """Converts and checks each declared field when it is made. Any other field is a section: `Settings` itself."""

    def __post_init__(self) -> None:
        for name, own in declared(type(self)).items():
            setattr(self, name, own.read(getattr(self, name)))

    def as_stored(self) -> dict[str, Any]:
        """The values as a run folder stores them, with text in place of each `Named`."""
        return {name: _as_stored(value) for name, value in vars(self).items()}

    @classmethod
    def taken_from(cls: type[_Settings], values: Mapping[str, Any]) -> _Settings:
        """Make these settings from the values that they declare, and ignore the others."""
        return cls(**{name: values[name] for name in declared(cls) if values.get(name) is not None})

    @classmethod
    def from_table(cls: type[_Settings], table: Mapping[str, Any], section: str = "") -> _Settings:
        """Make the settings from values under their proper keys. Messages name the `section`."""
        own, prefix = declared(cls), f"{section}." if section else ""
        return cls(**{key: own[key].read(value, prefix) if key in own else value for key, value in table.items()})


def proper_keys(name: str, table: Any, kind: type[Settings], extra: tuple[str, ...] = ()) -> dict[str, Any]:
    """The table under its proper keys, which may be typed in any letter case and with hyphens."""
    if not isinstance(table, Mapping):
        hint = " To set the horizons, use the key 'horizons'." if name == "horizon" else ""
        raise InputError(
            f"In a study file, {name} must be a section, written [{name}], and not the value {table!r}.{hint}"
        )
    accepted = [*(field.name for field in dataclasses.fields(kind)), *extra]
    proper = {choose(f"{name} key", key.replace("-", "_"), accepted): value for key, value in table.items()}
    if len(proper) < len(table):
        raise InputError(f"One of these {name} keys is given twice, in different spellings: {', '.join(table)}.")
    return proper


def given_keys(
    section: str, content: Mapping[str, Any], flags: Mapping[str, Any], kind: type[Settings]
) -> dict[str, Any]:
    """A file's keys, at its top or under the section, and the flags, which win."""
    top = proper_keys("study", content, kind, (section,))
    own = proper_keys(section, top.pop(section, {}), kind)
    return top | own | proper_keys(section, flags, kind)


def with_keywords(kind: type[Settings]) -> Callable[[_Function], _Function]:
    """Show a class's settings in a function's signature, in place of the `**keywords` that it makes the class from."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        for own in declared(kind).values():
            keyword = inspect.Parameter(own.name, inspect.Parameter.KEYWORD_ONLY, default=own.default)
            parameters.append(keyword.replace(annotation=own.annotation))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate
