"""Refusing a --reference that does not exist, before any model is loaded."""

from pathlib import Path

from jaxpure.errors import InputError
from jaxpure.names import is_import_path, refuse_missing_code

_BUILT_IN = ("diffusers", "twin")


def refuse_missing_reference(name: str | None, *, takes_golden: bool) -> None:
    """Refuse a name that is not a built-in reference, the user's code or, with `takes_golden`, an .npz file."""
    if not name or name.lower() in _BUILT_IN:
        return
    if takes_golden and name.lower().endswith(".npz"):
        if not Path(name).is_file():
            raise InputError(f"--reference names the file {name}, which does not exist.")
    elif is_import_path(name):
        refuse_missing_code(name)
    else:
        raise InputError(
            f"--reference {name!r} is not a built-in reference ({' or '.join(_BUILT_IN)}), and it is not of the form "
            "package.module:name or file.py:name."
        )
