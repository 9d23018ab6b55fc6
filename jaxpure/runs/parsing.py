"""From TOML files and flags to a `Study`."""

import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError
from jaxpure.runs.study import EXPERIMENTS, Study
from jaxpure.settings import build, proper_keys

MAX_BYTES = 2**20
STUDIES = Path(__file__).parent.parent / "assets" / "studies"
_SHARED_KEYS = ("images", "horizons")


def parse_study(content: Mapping[str, Any], overrides: Mapping[str, Any]) -> Study:
    """Build a study from a file's tables and from flags, which win.

    An override's key is dotted, as "injection.epsilons", and is passed over when its value is None. `images`
    and `horizons` at the top stand for every experiment.
    """
    table = proper_keys("study", content, Study, _SHARED_KEYS)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    shared = {key: table.pop(key) for key in _SHARED_KEYS if key in table}
    forced = {key: overrides.pop(key) for key in _SHARED_KEYS if key in overrides}
    table.setdefault("attack", {})
    for name, kind in typing.get_type_hints(Study).items():
        if name in table and name in ("attack", *EXPERIMENTS):
            section = proper_keys(name, table[name], (typing.get_args(kind) or (kind,))[0])
            table[name] = section if name == "attack" else shared | section | forced
    for key, value in overrides.items():
        name, _, inner = key.partition(".")
        if inner and name not in table:
            raise InputError(f"{inner} is a setting of the {name} experiment, which this study does not run.")
        table[name] = table[name] | {inner: value} if inner else value
    return build(Study, table)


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
