"""Reading the TOML file of a study or of an evaluation."""

import tomllib
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError

MAX_BYTES = 2**20
STUDIES = Path(__file__).parent.parent / "assets" / "studies"


def shipped_studies() -> dict[str, Path]:
    """The file of each built-in study, by the study's name."""
    return {path.stem: path for path in sorted(STUDIES.glob("*.toml"))}


def read_study(source: str) -> dict[str, Any]:
    """Read the tables of a TOML file, or of the built-in study of that name."""
    named = shipped_studies()
    path = named.get(source.lower(), Path(source).expanduser())
    if not path.is_file():
        raise InputError(f"{source} is neither a study file nor the name of a built-in study ({', '.join(named)}).")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES // 2**20} MiB, the limit for a study file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{source} is not valid TOML: {error}. "
            'Write fractions in quotes, as in "8/255", and Windows paths in single quotes.'
        ) from None
