"""What `leaderboard.json` holds, and reading such files, which may come from other people."""

import dataclasses
import sys
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError
from jaxpure.report.joining.folders import is_joined, is_run
from jaxpure.storage import files

NAME, FORMAT = "leaderboard.json", 1
AUTHORS_FIELDS = ("link", "name", "authors", "additional_data", "venue", "architecture")
"""RobustBench's fields that an entry's authors fill in. They are kept when the file is written again."""
_MOST_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """A share of the images, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Check:
    """A row of `evaluate_checks`."""

    attack: str
    check: str
    result: str
    value: float | None


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost per image of the defence and of all attacks. Calls that cannot be counted are None."""

    device: str
    defence_seconds: float | None
    defence_calls: float | None
    attack_seconds: float | None
    attack_calls: float | None


@dataclasses.dataclass(frozen=True, order=True)
class Departure:
    """A setting with the entry's value, and with the protocol's."""

    setting: str
    value: str
    protocol: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One defence under one threat model. The fields down to `unreliable` are RobustBench's, in its formats."""

    format: int = FORMAT
    link: str | None = None
    name: str
    authors: str | None = None
    additional_data: bool | None = None
    number_forward_passes: int
    dataset: str
    venue: str | None = None
    architecture: str
    eps: str
    clean_acc: str
    reported: str
    autoattack_acc: str
    footnote: str
    unreliable: bool
    threat_model: str
    protocol_version: int
    classifier: str
    purifier: str
    precision: str
    images: int
    clean: Accuracy
    robust: Accuracy
    adaptive: bool
    checks: list[Check]
    failed_checks: list[str]
    warnings: str
    cost: Cost
    sha256: dict[str, str | None]
    versions: dict[str, str]
    departures: list[Departure]
    command: str

    @property
    def measurement(self) -> tuple[str, ...]:
        """The fields that distinguish the entry from the others of its run."""
        return self.purifier, self.threat_model, self.eps


def _as_type(kind: Any, value: Any, field: str) -> Any:
    """Convert a JSON value to a type of `Entry`. A ValueError names the field that is missing or of another type."""
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in parts:
        return None if value is None else _as_type(parts[0], value, field)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = typing.get_type_hints(kind).items()
        return kind(**{name: _as_type(own, value.get(name), f"{field}.{name}") for name, own in fields})  # type: ignore[operator]
    if container is list and isinstance(value, list):
        return [_as_type(parts[0], each, field) for each in value]
    if container is dict and isinstance(value, dict):
        return {key: _as_type(parts[1], each, field) for key, each in value.items()}
    is_number = kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max
    if is_number or (kind is not float and type(value) is kind):
        return value
    raise ValueError(field.removeprefix("."))


def _entry(path: Path, content: Any) -> Entry:
    if not (isinstance(content, dict) and "format" in content and "departures" in content):
        raise InputError(f"{path} is not a leaderboard entry. An evaluation with --protocol standard writes one.")
    files.refuse_other_format(path, content, FORMAT)
    try:
        entry: Entry = _as_type(Entry, content, "")
    except ValueError as error:
        raise InputError(
            f"The field '{error}' of the leaderboard entry in {path} is missing or has the wrong type."
        ) from None
    if not all(0 <= each.low <= each.value <= each.high <= 1 for each in (entry.clean, entry.robust)):
        raise InputError(f"The entry in {path} has an accuracy outside its own interval, or outside the range 0 to 1.")
    return entry


def read_entries(path: Path) -> list[Entry]:
    """The entries of one file, which holds one as an object or several as a list."""
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path} is larger than {_MOST_BYTES // 2**20} MiB, the limit for a file of leaderboard entries."
        )
    content = files.read_json_value(path)
    return [_entry(path, each) for each in (content if isinstance(content, list) else [content])]


def entry_files_in(path: Path) -> Iterator[Path]:
    """The JSON file itself, or a folder's JSON files and the `leaderboard.json` of each folder below it."""
    own = [path] if path.is_file() else [path / NAME] if is_run(path) or is_joined(path) else files.visible(path)
    yield from (each for each in own if each.suffix.lower() == ".json" and each.is_file())
    yield from sorted(path.glob(f"*/**/{NAME}"))


def _filled_in(path: Path) -> dict[tuple[str, ...], dict[str, Any]]:
    try:
        earlier = read_entries(path) if path.exists() else []
    except InputError as error:
        raise InputError(f"{error} Correct or delete the file, and run the command again.") from None
    return {entry.measurement: {key: getattr(entry, key) for key in AUTHORS_FIELDS} for entry in earlier}


def write_entries(folder: Path, entries: Sequence[Entry]) -> None:
    """Write the entries, with whatever their authors have filled in since the file was last written."""
    filled_in = _filled_in(folder / NAME)
    content = [dataclasses.asdict(entry) | filled_in.get(entry.measurement, {}) for entry in entries]
    files.write_json(folder / NAME, content[0] if len(content) == 1 else content)
