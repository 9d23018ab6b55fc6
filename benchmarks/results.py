"""What `benchmarks.everything` leaves in its output folder: a page of tables, and an archive that it resumes from."""

import contextlib
import dataclasses
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError
from jaxpure.storage import files

FORMAT = 1
ARCHIVE, PAGE, OUTPUT = "results.zip", "tables.md", "output.txt"
NOT_RUN, STOPPED, DONE, FAILED = "not run", "stopped by the time limit", "done", "failed"
_STATE = "everything.json"


@dataclasses.dataclass
class StageState:
    """`seconds` are those that the stage has taken in the present plan, and `last_seconds` in its latest process."""

    status: str = NOT_RUN
    seconds: float = 0.0
    last_seconds: float = 0.0


def _is_kept(path: Path) -> bool:
    """An experiment's attacked images are large, and are quickly made again. Those of `auto` are results."""
    is_remade = "attacked" in path.parts and path.parts[0] != "auto"
    is_cached = path.parts[0] == "cache" and path.parts[1] != "kernels"
    return not (is_remade or is_cached or any(part.startswith(".") for part in path.parts))


class Results:
    """The work so far. Each stage has a folder of its name in `folder`, which need not outlast the call."""

    def __init__(self, folder: Path, identity: Mapping[str, Any], archive: Path | None) -> None:
        """Begin with the content of `archive`, which must have been made under the same `identity`."""
        self.folder, self.identity = folder, dict(identity)
        self.stages: dict[str, StageState] = {}
        self.minutes_given = 0.0
        """The sum of the time limits of the present plan's calls."""
        if archive:
            stored = self._extract(archive)
            if changed := [key for key, value in identity.items() if stored["identity"].get(key) != value]:
                raise InputError(
                    f"{archive} was made with a different --{', --'.join(changed)}. Use a new --out folder."
                )
            self.stages = {name: StageState(**state) for name, state in stored["stages"].items()}
            self.minutes_given = stored["minutes_given"]

    def _extract(self, archive: Path) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(archive) as opened:
                opened.getinfo(_STATE)
                opened.extractall(self.folder)
        except (OSError, zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise InputError(f"{archive} is not a complete {ARCHIVE} from this command ({error}).") from None
        return files.read_json(self.folder / _STATE, FORMAT)

    def state(self, stage: str) -> StageState:
        """The stage's state, to read or to change."""
        return self.stages.setdefault(stage, StageState())

    def has_tables(self, stage: str) -> bool:
        """Whether the stage has written its page."""
        return (self.folder / stage / PAGE).exists()

    def _sections(self) -> Iterator[str]:
        yield "# Results"
        yield "\n".join(f"- `{name}`: {state.status}" for name, state in self.stages.items())
        for name, state in self.stages.items():
            page, output = self.folder / name / PAGE, self.folder / name / OUTPUT
            if state.status != NOT_RUN:
                yield f"## {name}: {state.status}"
            if page.exists():
                yield page.read_text(encoding="utf-8").strip()
            if output.exists() and (state.status == FAILED or not page.exists()):
                yield f"```\n{output.read_text(encoding='utf-8')[-6000:].strip()}\n```"

    def publish(self, out: Path) -> None:
        """Write the page and the archive to `out`, each whole or not at all. A stage may be at work meanwhile."""
        stages = {name: vars(state) for name, state in self.stages.items()}
        state = {"format": FORMAT, "identity": self.identity, "minutes_given": self.minutes_given, "stages": stages}
        files.write_json(self.folder / _STATE, state)
        files.write_text(out / PAGE, "\n\n".join(self._sections()) + "\n")
        with files.atomic(out / ARCHIVE) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names):
                if _is_kept(name := path.relative_to(self.folder)):
                    with contextlib.suppress(FileNotFoundError):
                        archive.writestr(name.as_posix(), path.read_bytes())
