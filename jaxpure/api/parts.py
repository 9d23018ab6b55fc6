"""The runs of a study. A study with several [[evaluate]] tables has one run for each, and a joined report."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxpure.api.kinds import KINDS, RunKind, Table, kind_of
from jaxpure.errors import InputError
from jaxpure.inputs.settings import InputSettings
from jaxpure.names import Named

if TYPE_CHECKING:
    from jaxpure.report.pages import Report
    from jaxpure.runs.run import Run

_FOLDER_NAME = re.compile(r"\w[\w .+-]{0,99}")
_REPORT_FOLDERS = ("latex", "figures", "records", "attacked")


class Part(NamedTuple):
    """One run of a study. A part with a `name` has a subfolder of that name."""

    kind: RunKind
    settings: InputSettings
    folder: Path
    name: str | None = None

    def open(self) -> "Run":
        """Load and check everything that the settings name."""
        return self.kind.open(self.settings, self.folder)


def _named_tables(tables: Sequence[Table]) -> Iterator[tuple[str, Table]]:
    """Each table without its key `name`, which by default is its place in the file."""
    taken = set(_REPORT_FOLDERS)
    for place, table in enumerate(tables, 1):
        if not isinstance(table, dict):
            raise InputError(f"Each [[evaluate]] must be a table, not {table!r}.")
        name = next((value for key, value in table.items() if key.lower() == "name"), f"evaluate-{place}")
        if not (isinstance(name, str) and _FOLDER_NAME.fullmatch(name)):
            raise InputError(
                f"The name {name!r} of an [[evaluate]] table is used as a folder name, so it may contain only letters, "
                "digits, spaces, dots and hyphens."
            )
        if name.lower() in taken:
            raise InputError(
                f"The name {name!r} is already used by another [[evaluate]] table, or by a folder of the report. "
                "Choose another name."
            )
        taken.add(name.lower())
        yield name, {key: value for key, value in table.items() if key.lower() != "name"}


def parse_parts(content: Table, flags: Table, out: Path) -> list[Part]:
    """Read a study's tables, and the flags that override them. Top-level keys apply to every [[evaluate]]."""
    key = next((key for key in content if key.lower() == "evaluate" and isinstance(content[key], list | tuple)), None)
    if key is None:
        kind = kind_of(content)
        return [Part(kind, kind.parse(content, flags, out), out)]
    from jaxpure.report.joining.folders import refuse_other_content

    refuse_other_content(out)
    if not content[key]:
        raise InputError("The study has an empty list of evaluations.")
    parts, kind = [], KINDS["evaluate"]
    for name, table in _named_tables(content[key]):
        try:
            parts.append(Part(kind, kind.parse({**content, key: table}, flags, out / name), out / name, name))
        except InputError as error:
            raise InputError(f"In the [[evaluate]] table {name}: {error}") from None
    return parts


def check_later_parts(parts: Sequence[Part]) -> None:
    """Open every part but the first, so that a mistake in one does not show only after days of work on the others."""
    for part in parts[1:]:
        try:
            part.open()
        except InputError as error:
            raise InputError(f"In the [[evaluate]] table {part.name}: {error}") from None


def build_study_report(parts: Sequence[Part], out: Path) -> "Report":
    """Write the report that joins the parts. Their names distinguish different models with the same name."""
    from jaxpure.report.build import build_joined_report

    return build_joined_report([Named.labelled(part.name, part.folder, has_options=False) for part in parts], out)
