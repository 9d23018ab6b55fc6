"""The run folders behind a report, and the `report.json` in which a joined report lists them."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpure.errors import InputError
from jaxpure.names import Named
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.records import Records
from jaxpure.storage import files

INDEX, FORMAT = "report.json", 1


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    """A run folder's `run.json` and records. An optional `label` distinguishes its rows from another folder's."""

    path: Path
    description: dict[str, Any]
    records: Records
    name: str = ""
    label: str | None = None

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        """Read a run, which may be unfinished."""
        folder = RunFolder(path)
        description, records = folder.description(), folder.records()
        if description is None or not records:
            raise InputError(
                f"{path} has no records to report. Give a run folder in which some images have been measured."
            )
        return cls(path, description, records, path.resolve().name)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the latest command that ran in the folder."""
        return self.description["settings"]

    @property
    def command(self) -> str:
        """The kind of run: "evaluate", "certify" or "study"."""
        return self.settings.get("command", "study")


def is_run(path: Path) -> bool:
    """Whether a run has been begun in the folder."""
    return any((path / name).exists() for name in ("run.json", "records", "attacked"))


def is_joined(path: Path) -> bool:
    """Whether the folder holds the report of other folders."""
    return (path / INDEX).is_file() and not is_run(path)


def _index(folder: Path) -> dict[str, Any]:
    index = files.read_json(folder / INDEX, FORMAT)
    entries = index.get("folders")
    if not (isinstance(entries, list) and all(isinstance(each, dict) and "path" in each for each in entries)):
        raise InputError(
            f"{folder / INDEX} does not list any run folders. Run 'jaxpure report FOLDER... --out DIR' again."
        )
    return index


def _listed(folders: Sequence[Named], within: Collection[Path] = ()) -> Iterator[tuple[Path, str | None]]:
    """Each run folder with its label. A joined report is replaced by the folders that it was made from."""
    for folder in folders:
        path = Path(folder.source).expanduser()
        if not path.exists():
            raise InputError(f"There is no folder {path}.")
        if not is_joined(path):
            yield path, folder.own_label
        elif path.resolve() not in within:
            parts = [
                Named("", os.path.normpath(path.resolve() / each["path"]), own_label=each.get("label"))
                for each in _index(path)["folders"]
            ]
            for part, label in _listed(parts, [*within, path.resolve()]):
                yield part, " ".join(filter(None, (folder.own_label, label))) or None


def read_runs(folders: Sequence[Named]) -> list[StoredRun]:
    """Read each folder once. If there are several, they must all be evaluations."""
    listed: dict[Path, tuple[Path, str | None]] = {}
    for path, label in _listed(folders):
        listed.setdefault(path.resolve(), (path, label))
    if not listed:
        raise InputError("Give at least one run folder.")
    runs = [dataclasses.replace(StoredRun.read(path), label=label) for path, label in listed.values()]
    for run in runs if len(runs) > 1 else ():
        if run.command != "evaluate":
            kind = "certificates" if run.command == "certify" else "the experiments of a study"
            raise InputError(f"{run.path} holds {kind}, but only evaluations can be joined. Report that folder alone.")
    names = [run.label or run.name for run in runs]
    return [
        dataclasses.replace(run, name=name if names.count(name) == 1 else str(run.path))
        for run, name in zip(runs, names, strict=True)
    ]


def refuse_other_content(out: Path) -> None:
    """Refuse to write a joined report where it would replace a file or a run's own tables."""
    files.refuse_unwritable(out)
    if out.is_file() or is_run(out):
        what = "a file" if out.is_file() else "a run folder"
        raise InputError(f"{out} is {what}, and a joined report needs a folder of its own. Choose another --out.")
    if (out / INDEX).exists():
        _index(out)


def write_index(out: Path, runs: Sequence[StoredRun], written: Collection[Path]) -> None:
    """Record the report's folders and files, and delete the files of an earlier report that this one lacks."""
    now = sorted(path.relative_to(out).as_posix() for path in written)
    earlier = _index(out).get("files", ()) if (out / INDEX).exists() else ()
    for path in (path for pattern in ("*.csv", "latex/*", "figures/*") for path in out.glob(pattern)):
        if (name := path.relative_to(out).as_posix()) in earlier and name not in now:
            path.unlink()
    folders: list[Mapping[str, Any]] = [
        {"path": Path(os.path.relpath(run.path.resolve(), out.resolve())).as_posix(), "label": run.label}
        for run in runs
    ]
    files.write_json(out / INDEX, {"format": FORMAT, "folders": folders, "files": now})
