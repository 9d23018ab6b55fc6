"""The commands that run experiments: one at a time, from a study file, or as the demo."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpure.cli.console import duration, meter, say, show_table

# Each flag: the setting that it overrides, its value's name and its help. Values are parsed as in a study file.
_FLAGS = {
    "score": ("score", "MODEL", "Name, checkpoint, converted folder or package.module:name. Default: ddpm-cifar10."),
    "data": ("data", "DATA", "cifar10 (the default), an .npz file, a CIFAR-10 archive or an image folder."),
    "images": ("images", "N", "How many images. A larger number extends a run."),
    "offset": ("offset", "N", "The first image."),
    "subset_seed": ("subset_seed", "N", "Take the images in the order of DiffPure's random subset."),
    "image_size": ("image_size", "N", "The size that the models were trained at, if not their family's."),
    "horizons": ("horizons", "LIST", "Steps of 1000 to start from, as 100,200."),
    "sampler": ("sampler", "NAME", "euler (the paper's), diffpure, ddpm or ddim."),
    "stride": ("stride", "N", "Take fewer steps, each this long."),
    "seed": ("seed", "N", "Fixes all noise. Default: 0."),
    "precision": ("precision", "NAME", "auto (the default), float32, bfloat16 or float16."),
    "batch": ("batch", "N", "States that the network takes at once. Default: what fits the device."),
    "coupling": ("coupling", "LIST", "shared, independent or both (the default)."),
    "control_images": ("control_images", "N", "Run the null control on the first N images. Default: 32."),
    "classifier": ("classifier", "MODEL", "As for --score. Default: cifar10-resnet56."),
    "mean": ("mean", "LIST", "The classifier's channel means, if not its family's."),
    "std": ("std", "LIST", "The classifier's channel deviations, if not its family's."),
    "norm": ("attack.norm", "NAME", "PGD's norm: linf (the default) or l2."),
    "budget": ("attack.budget", "X", "PGD's radius on the 0 to 1 scale. Default: 8/255."),
    "iterations": ("attack.iterations", "N", "PGD's steps. Default: 20."),
    "epsilons": ("injection.epsilons", "LIST", "Lengths of the injected push. Default: 1e-4,3e-4,1e-3."),
    "positions": ("injection.positions", "LIST", "Where to inject, as fractions q of the chain. Default: 0.1 to 0.9."),
    "method": ("injection.method", "NAME", "difference, or tangent for the limit ε → 0 under shared noise."),
    "check_images": ("injection.check_images", "N", "With tangents, also take differences on the first N images."),
    "alphas": ("damping.alphas", "LIST", "Damping factors a. Default: 0.5,0.7,0.9."),
    "steps": ("damping.steps", "LIST", "Numbers K of damped steps. Default: 20,40,60,80."),
    "probes": ("sensitivity.probes", "N", "Backward passes for the root-mean-square gain. Default: 2."),
    "worst_at": ("sensitivity.worst_at", "LIST", "Positions q for the worst direction, or none. Default: 0.1,0.5,0.9."),
    "lanczos": ("sensitivity.lanczos", "N", "Iterations toward the worst direction. Default: 8."),
}
_CLASSIFIER = ("classifier", "mean", "std", "norm", "budget", "iterations")
_EXPERIMENTS = {
    "trajectory": ("Follow the distance between a clean and an attacked chain.", ()),
    "injection": ("Push the chain at nine steps, and measure the gain to the output.", _CLASSIFIER),
    "horizon": ("Measure accuracy after purification, clean and attacked, at each horizon.", ("control_images",)),
    "damping": ("Measure accuracy when the first steps are damped, beside the undamped chain.", ("control_images",)),
    "sensitivity": (
        "Differentiate the chain: random, adversarial and worst-case gains.",
        ("control_images", "coupling"),
    ),
}

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/ and the study's name.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Give evaluations, memory and time, and write nothing.")]


def _with_flags(names: list[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer the named flags in place of a command's `**flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        for name in names:
            option = typer.Option(f"--{name.replace('_', '-')}", metavar=_FLAGS[name][1], help=_FLAGS[name][2])
            kind = Annotated[str | None, option]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _run(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, dry_run: bool) -> None:
    from jaxpure.runs.paper import settings_rows
    from jaxpure.runs.parsing import parse_study
    from jaxpure.runs.runner import Run

    run = Run(parse_study(content, {_FLAGS[name][0]: value for name, value in flags.items()}), out)
    show_table("Settings", ("setting", "value", "departure"), settings_rows(run.description["settings"]))
    precisions = ", ".join(f"{work} in {name}" for work, name in run.precisions.items())
    say(f"On {run.description['device']['kind']}, {run.batch} states at a time: {precisions}.")
    if dry_run:
        cost = run.estimate()
        say(
            f"Still to run: {cost.evaluations:,} network evaluations, in about {cost.memory / 2**30:.2f} GiB of memory."
        )
        say(f"Expected time on this device: {duration(cost.seconds)}, besides compiling and attacks.")
        return
    with meter("evaluations") as progress:
        run.execute(progress.begin)
    report(out)


def experiment_command(name: str) -> Callable[..., None]:
    """The command for one experiment, with the flags that apply to it."""
    summary, left_out = _EXPERIMENTS[name]
    sections = {flag: key.rpartition(".")[0] for flag, (key, _, _) in _FLAGS.items()}

    @_with_flags([flag for flag in _FLAGS if sections[flag] in ("", "attack", name) and flag not in left_out])
    def command(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
        tangent = (flags.get("method") or "").lower() == "tangent"
        _run({name: {}} | ({"coupling": "shared"} if tangent else {}), flags, out or Path("runs", name), dry_run)

    command.__doc__ = summary
    return command


EXPERIMENT_COMMANDS = {name: experiment_command(name) for name in _EXPERIMENTS}


@_with_flags(list(_FLAGS))
def run(
    study: Annotated[str, typer.Argument(help="A TOML file, or 'paper' for the whole paper.")],
    out: Out = None,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Run a study. Flags override the file; the same command resumes."""
    from jaxpure.runs.parsing import read_study

    _run(read_study(study), flags, out or Path("runs", Path(study).stem), dry_run)


@_with_flags(["score", "images", "stride", "seed", "precision", "batch"])
def demo(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Preview every experiment on the real ddpm-cifar10 model, in minutes, with nothing to configure."""
    import jax

    from jaxpure.runs.parsing import read_study

    study = "demo" if jax.default_backend() == "cpu" else "demo-accelerator"
    _run(read_study(study), flags, out or Path("runs", "demo"), dry_run)


def report(folder: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Make the tables, figures and page again from a run's records."""
    from jaxpure.report.build import build_report

    built = build_report(folder)
    for finding in built.findings:
        say(f"- {finding}")
    for table in built.summaries:
        show_table(table.title, table.header, table.rows)
    if built.preview:
        say("This is a preview: few images and long steps. 'jaxpure run paper' is the whole study.")
    say(f"Report: {built.page.absolute()}")
