"""A MkDocs hook that fills in the reference pages from the commands' flags and the public functions."""

import html
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import typer

import jaxpure
from jaxpure import blocks
from jaxpure.attacks.settings import PGDSettings
from jaxpure.cli.flags import help_text
from jaxpure.cli.help import flags_by_heading
from jaxpure.cli.main import app
from jaxpure.evaluation.settings import EvaluationOptions
from jaxpure.settings import declared

_KEYWORDS = {"evaluate": EvaluationOptions, "pgd": PGDSettings}
_RESULTS = ("evaluate", "load_run", "gains", "audit")
"""The functions that return a class of jaxpure's own, which the reference describes too."""


def _plain(text: str) -> str:
    """Help text as Markdown that shows every character as it is."""
    return html.escape(text, quote=False).translate({ord(each): f"\\{each}" for each in "*_[]|"})


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"| <code style='white-space: nowrap'>{_plain(name)}</code> | {_plain(help)} |" for name, help in rows)
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _flag_row(flag: Any) -> tuple[str, str]:
    names = ", ".join([*flag.opts, *flag.secondary_opts])
    has_default = flag.show_default and flag.default is not None and not flag.is_flag
    return f"{names} {flag.metavar or ''}".strip(), flag.help + f" Default: {flag.default}." * has_default


def _command_sections(name: str, command: Any) -> Iterator[str]:
    yield f"## {name}"
    yield _plain(inspect.cleandoc(command.help))
    if arguments := [each for each in command.params if each.param_type_name == "argument"]:
        yield _table("Argument", ((each.metavar or each.name.upper(), each.help) for each in arguments))
    for heading, flags in flags_by_heading(command).items():
        if flags:
            yield _table(heading, map(_flag_row, flags))
    for own_name, subcommand in getattr(command, "commands", {}).items():
        yield from _command_sections(f"{name} {own_name}", subcommand)


def command_reference() -> str:
    """A section for each command, with its arguments and flags."""
    return "\n\n".join(_command_sections("jaxpure", typer.main.get_command(app)))


def _directive(member: Any) -> str:
    return f"::: {member.__module__}.{member.__qualname__}"


def _python_sections() -> Iterator[str]:
    yield "## jaxpure"
    for name in jaxpure.__all__:
        if name != "blocks":
            yield _directive(getattr(jaxpure, name))
        if name in _KEYWORDS:
            yield _table("Keyword", ((own.name, help_text(own)) for own in declared(_KEYWORDS[name]).values()))
    yield "## Results"
    yield from (_directive(inspect.signature(getattr(jaxpure, name)).return_annotation) for name in _RESULTS)
    yield "## jaxpure.blocks"
    yield "::: jaxpure.blocks\n    options: {members: false, show_root_heading: false, show_root_toc_entry: false}"
    yield from (f"::: jaxpure.blocks.{name}" for name in blocks.__all__)


def python_reference() -> str:
    """A directive of mkdocstrings for each public name, and a table for each function's keywords."""
    return "\n\n".join(_python_sections())


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append the reference to the introduction that the page's file holds."""
    reference = {"commands.md": command_reference, "api.md": python_reference}.get(page.file.src_uri)
    return f"{markdown}\n\n{reference()}" if reference else markdown
