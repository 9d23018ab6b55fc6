"""Refusing a --reference that names nothing, before the model that it is for is loaded."""

from pathlib import Path

from jaxpure.errors import InputError
from jaxpure.names import is_import_path, refuse_missing_code

_BUILT_IN = ("diffusers", "twin")


def refuse_missing_reference(name: str | None, *, takes_golden: bool) -> None:
    """A reference is built in, the user's code, or for a command that `takes_golden` files an .npz file."""
    if not name or name.lower() in _BUILT_IN:
        return
    if takes_golden and name.lower().endswith(".npz"):
        if not Path(name).is_file():
            raise InputError(f"There is no file {name}.")
    elif is_import_path(name):
        refuse_missing_code(name)
    else:
        raise InputError(
            f"{name!r} is not {' or '.join(_BUILT_IN)}, and not of the form package.module:name or file.py:name."
        )
