"""Limits on the memory and the work that reading one file may use."""

import dataclasses
from pathlib import Path

from jaxpure.errors import InputError, refuse_oversized

MAX_OBJECTS = 5_000_000
MAX_NAMES = 2_000
MAX_DEPTH = 150


@dataclasses.dataclass
class Allowance:
    """Counts the bytes and objects that a file expands to, and raises an `InputError` when a limit is exceeded."""

    path: Path
    max_bytes: int
    bytes_taken: int = 0
    objects_taken: int = 0

    def take_bytes(self, count: int) -> None:
        """Count bytes before they are read or allocated, and refuse the file if the total exceeds the limit."""
        self.bytes_taken += count
        refuse_oversized(self.path, self.bytes_taken, self.max_bytes)

    def take_objects(self, count: int) -> None:
        """Count objects before they are built or visited, and refuse the file if the total exceeds the limit."""
        self.objects_taken += count
        if self.objects_taken > MAX_OBJECTS:
            raise InputError(
                f"{self.path} holds more than {MAX_OBJECTS:,} objects, which is jaxpure's limit for one file."
            )

    def check_names(self, count: int) -> None:
        """Refuse a pickle that names too many classes and functions."""
        if count > MAX_NAMES:
            raise InputError(
                f"{self.path} refers to more than {MAX_NAMES:,} classes and functions, which is jaxpure's limit for "
                "one file."
            )

    def check_depth(self, depth: int) -> None:
        """Refuse a value that is nested too deeply."""
        if depth > MAX_DEPTH:
            raise InputError(
                f"{self.path} has values nested more than {MAX_DEPTH} levels deep, which is jaxpure's limit."
            )
