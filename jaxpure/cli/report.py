"""The command that makes a report from finished work, and how every command prints one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxpure.cli.console import say, show_table
from jaxpure.errors import InputError
from jaxpure.names import Named

if TYPE_CHECKING:
    from jaxpure.report.pages import Report

_FOLDERS = (
    "Run folders, or leaderboard entries as JSON files or folders of them. LABEL=FOLDER tells apart different models "
    "that have one name."
)


def report(
    folders: Annotated[list[str], typer.Argument(help=_FOLDERS, metavar="FOLDER...")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Several folders need it.")] = None,
) -> None:
    """Make a run's tables, figures and page again, join several evaluations into one table, or draw a leaderboard."""
    from jaxpure.report.build import build_joined_report, build_report
    from jaxpure.report.joining.folders import is_joined, is_run
    from jaxpure.report.leaderboard.boards import build_leaderboard
    from jaxpure.report.leaderboard.entry_files import entry_files_in

    named = [Named.parse_labelled(folder, has_options=False) for folder in folders]
    first, *_ = paths = [Path(each.source).expanduser() for each in named]
    if len(named) > 1 and out is None:
        raise InputError("Several folders are joined into a new one. Give it with --out DIR.")
    if any(not (is_run(path) or is_joined(path)) and any(entry_files_in(path)) for path in paths):
        show_report(build_leaderboard(paths, out or (first.parent if first.is_file() else first)))
        return
    is_in_place = len(named) == 1 and (out is None or out.resolve() == first.resolve())
    show_report(
        build_report(first) if is_in_place and not is_joined(first) else build_joined_report(named, out or first)
    )


def show_report(built: "Report") -> None:
    """Print a report's findings, main tables and warnings."""
    for finding in built.findings:
        say(f"- {finding}")
    for table in built.summaries:
        show_table(table.title, table.full_header, table.rows)
        if table is built.summaries[0] and table.notes:
            say(" ".join(table.notes))
    for warning in built.warnings:
        say(f"Warning: {warning}")
    if built.preview:
        say("This is a preview: few images and long steps. 'jaxpure run paper' is the whole study.")
    say(f"Report: {built.page.absolute()}")
