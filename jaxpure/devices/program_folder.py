"""The folder in which this process stores compiled programs. This module does not import JAX, to keep `--help` fast."""

import dataclasses
import hashlib
import os
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def source_digest() -> str:
    """A SHA-256 of the package's Python files and of its built kernel."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "assets"})
        for path in (Path(folder, name) for name in sorted(names) if name.endswith((".py", ".so", ".pyd"))):
            content = path.read_bytes()
            digest.update(f"{path.relative_to(_PACKAGE)} {len(content)}".encode() + content)
    return digest.hexdigest()


@dataclasses.dataclass
class ProgramFolder:
    """`path` is None while programs are neither read nor written. `source` is the digest of jaxpure's code."""

    path: Path | None = None
    source: str = ""

    def open(self, path: Path) -> None:
        """Store programs in `path` from now on. The source is hashed now, before most of it is imported."""
        self.path, self.source = path, source_digest()

    def close(self) -> None:
        """Stop using the folder, as before importing a user's code, which may change anything that a trace reads."""
        self.path = None

    @property
    def is_source_unchanged(self) -> bool:
        """Whether the files are still as they were hashed. After an edit, this process may run either version."""
        return source_digest() == self.source


program_folder = ProgramFolder()
