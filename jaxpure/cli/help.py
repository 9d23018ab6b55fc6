"""The layout of `--help`: a long list of flags is grouped under headings, and a switch shows no value."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_COMMON = "Common options"
_FIRST = ("purifier", "classifier", "score", "data", "images", "attack", "norm", "budget", "protocol", "out", "dry_run")
_HEADINGS = {
    "Attack": ("iterations", "eot", "max_calls", "gradient", "step", "surrogate", "last_draw", "attacked"),
    "Threat model": ("target", "quantize", "known_noise"),
    "Scoring and seeds": ("draws", "scoring", "ensemble", "seed"),
    "Purifier": ("horizons", "sampler", "stride", "weights"),
    "Choice of images": ("offset", "classes", "subset_seed", "subset_size", "crop"),
    "Labels": ("labels", "label_column", "first_label", "class_order"),
    "Model settings that a checkpoint does not record": (
        *("mean", "std", "image_size", "ema", "schedule", "prediction", "attention_order", "heads", "head_width"),
    ),
    "Device and run folder": ("batch", "precision", "in_torch", "deterministic", "adopt"),
}
_MOST_UNGROUPED = 20


def flags_by_heading(command: Any) -> dict[str, list[Any]]:
    """The flags that a command's help shows, by heading. Flags that no heading lists are common options."""
    flags = {each.name: each for each in command.params if each.param_type_name == "option" and not each.hidden}
    if len(flags) <= _MOST_UNGROUPED:
        return {"Options": list(flags.values())}
    grouped = {heading: [flags.pop(name) for name in names if name in flags] for heading, names in _HEADINGS.items()}
    common = [flags.pop(name) for name in _FIRST if name in flags]
    return {heading: own for heading, own in {_COMMON: [*common, *flags.values()], **grouped}.items() if own}


def _arrange(command: Any, context: Any) -> None:
    """Give each flag its heading and its place. Typer shows `--help` itself last, under the last heading."""
    by_heading = flags_by_heading(command)
    shown = [flag for flags in by_heading.values() for flag in flags]
    command.params = [each for each in command.params if each not in shown] + shown
    by_heading[next(reversed(by_heading))].append(command.get_help_option(context))
    for heading, flags in by_heading.items():
        for flag in flags:
            flag.rich_help_panel = heading
            flag.metavar = "" if flag.is_flag else flag.metavar


class _WithLayout:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _arrange(self, ctx)
        super().format_help(ctx, formatter)  # type: ignore[misc]


class Command(_WithLayout, TyperCommand):
    """A command whose help has this layout."""


class Group(_WithLayout, TyperGroup):
    """A group of commands whose help has this layout."""
