"""How large data may be."""

from jaxpure.errors import InputError, refuse_oversized

MAX_BYTES = 8 * 2**30
MAX_SIDE = 4096


def check_expansion(name: object, size: int) -> None:
    """Refuse data or an archive that would take more than `MAX_BYTES` of memory."""
    refuse_oversized(name, size, MAX_BYTES)


def check_side(name: object, side: int) -> None:
    """Refuse images larger than any model takes."""
    if side > MAX_SIDE:
        raise InputError(f"{name} asks for images of {side}x{side}; the limit is {MAX_SIDE}x{MAX_SIDE}.")
