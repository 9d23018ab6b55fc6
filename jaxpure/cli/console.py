"""What the commands print. Text is never interpreted as markup, so names that users chose are printed unchanged."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def say(text: str) -> None:
    """Print a line unwrapped, so that paths can be copied."""
    print(text, flush=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. It fits the terminal's width, and in a log file it may be up to 200 columns wide."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
