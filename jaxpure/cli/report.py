"""The command that makes a report from finished work, and the function that prints a report for every command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxpure.cli.console import say, show_table
from jaxpure.errors import InputError
from jaxpure.names import Named

if TYPE_CHECKING:
    from jaxpure.report.pages import Report

_FOLDERS = (
    "Run folders, or leaderboard entries as JSON files or folders of JSON files. Write LABEL=FOLDER to distinguish "
    "different models that have the same name."
)


def report(
    folders: Annotated[list[str], typer.Argument(help=_FOLDERS, metavar="FOLDER...")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write the report into. It is required with several folders."),
    ] = None,
) -> None:
    """Rebuild a run's report, join several evaluations into one table, or make a leaderboard.

    Given one run folder, the command rebuilds its tables, figures and report page from the stored records.

    Given several run folders, it joins their evaluations into one report in --out.

    Given leaderboard entries, it makes a leaderboard from them.
    """
    from jaxpure.report.build import build_joined_report, build_report
    from jaxpure.report.joining.folders import is_joined, is_run
    from jaxpure.report.leaderboard.boards import build_leaderboard
    from jaxpure.report.leaderboard.entry_files import entry_files_in

    named = [Named.parse_labelled(folder, has_options=False) for folder in folders]
    first, *_ = paths = [Path(each.source).expanduser() for each in named]
    if len(named) > 1 and out is None:
        raise InputError("Joining several folders needs a folder for the joined report. Give one with --out DIR.")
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
        elif built.preview and table.notes:
            say("\n".join(table.notes))
    for warning in built.warnings:
        say(f"Warning: {warning}")
    if built.preview:
        say("This is a preview, with few images and shortened chains. Do not quote its numbers.")
    say(f"Report: {built.page.absolute()}")
