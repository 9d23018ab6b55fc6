"""Limits on the size of data."""

from jaxpure.errors import InputError, refuse_oversized

MAX_BYTES = 8 * 2**30
MAX_SIDE = 4096


def check_expansion(name: object, size: int) -> None:
    """Refuse data or an archive that would need more than `MAX_BYTES` of memory."""
    refuse_oversized(name, size, MAX_BYTES)


def check_side(name: object, side: int) -> None:
    """Refuse images with a side of more than `MAX_SIDE` pixels."""
    if side > MAX_SIDE:
        raise InputError(f"The image size of {name} is {side} pixels, but the limit is {MAX_SIDE}x{MAX_SIDE}.")
