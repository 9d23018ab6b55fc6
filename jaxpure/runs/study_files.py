"""Reading the TOML file of a study or of an evaluation."""

import tomllib
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError

MAX_BYTES = 2**20
STUDIES = Path(__file__).parent.parent / "assets" / "studies"


def shipped_studies() -> dict[str, Path]:
    """The files of the studies that have names."""
    return {path.stem: path for path in sorted(STUDIES.glob("*.toml"))}


def read_study(source: str) -> dict[str, Any]:
    """The tables of a TOML file or of a study that ships with the package."""
    named = shipped_studies()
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
