"""Flags from the settings' declarations. Their values stay text, and are read as those of a study file are."""

import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any

import typer

from jaxpure.names import Named
from jaxpure.settings import Setting, as_text

Command = Callable[..., None]

_METAVARS = {int: "N", float: "X", str: "NAME", Named: "NAME"}


def help_text(setting: Setting, show_default: bool = True) -> str:
    """A setting's help, followed by its choices and its default."""
    declaration, sentences = setting.declaration, [setting.declaration.help]
    if len(declaration.choices) > 1:
        sentences.append(f"Choose {'any' if setting.is_list else 'one'} of: {', '.join(declaration.choices)}.")
    if show_default and setting.default is not None and setting.kind is not bool:
        sentences.append(f"Default: {as_text(setting.default)}.")
    return " ".join(sentences)


def _parameter(setting: Setting, show_default: bool, hidden: bool) -> inspect.Parameter:
    declaration, name = setting.declaration, setting.name.replace("_", "-")
    flags, value_type, metavar = [f"--{name}"], typing.cast(Any, str), None
    if setting.kind is bool:
        value_type = bool
        flags = [f"--{name}/--no-{name}"] if setting.default is None else flags
    else:
        value_type = list[str] if declaration.repeatable else str
        metavar = "LIST" if setting.is_list else declaration.metavar or _METAVARS[setting.kind]
    flags += [declaration.other_flag] if declaration.other_flag else []
    help = help_text(setting, show_default)
    option = typer.Option(*flags, metavar=metavar, help=help, show_default=False, hidden=hidden)
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_flags(
    settings: Iterable[Setting], *, show_defaults: bool = True, hidden: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Show typer a flag for each setting, in place of a command's `**flags`. `--help` leaves out the `hidden`."""

    def decorate(command: Command) -> Command:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        parameters += [_parameter(setting, show_defaults, setting.name in hidden) for setting in settings]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the user typed."""
    return {name: value for name, value in flags.items() if value not in (None, [])}
