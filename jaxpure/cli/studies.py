"""The commands that fill a run folder: an experiment, an evaluation, a study file or the demo."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxpure.cli import cluster
from jaxpure.cli.console import duration, meter, say, show_table
from jaxpure.cli.flags import ALL, ATTACKED, EVALUATION, INPUTS, PAIRED, SECTIONS, study_key, with_flags
from jaxpure.errors import InputError

if TYPE_CHECKING:
    from jaxpure.runs.session import Session

_EXPERIMENTS = {
    "trajectory": ("Follow the distance between a clean and an attacked chain.", ()),
    "injection": ("Push the chain at nine steps, and measure the gain to the output.", tuple(ATTACKED)),
    "horizon": ("Measure accuracy after purification, clean and attacked, at each horizon.", ("control_images",)),
    "damping": ("Measure accuracy when the first steps are damped, beside the undamped chain.", ("control_images",)),
    "sensitivity": (
        "Differentiate the chain: random, adversarial and worst-case gains.",
        ("control_images", "coupling"),
    ),
}

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/ and the study's name.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Give evaluations, memory and time, and write nothing.")]


def _carry_out(session: "Session", unit: str, dry_run: bool, estimates: tuple[str, str]) -> None:
    from jaxpure import hosts
    from jaxpure.report.build import settings_display

    if hosts.leads():
        settings = settings_display(session.description["settings"])
        show_table("Settings", settings.header, settings.rows)
    precisions = ", ".join(f"{work} in {name}" for work, name in session.description["precision"].items())
    device = session.description["device"]
    devices = f"{device['count']} x {device['kind']}" if device["count"] > 1 else device["kind"]
    say(f"On {devices}, {session.batch} states at a time: {precisions}.")
    if dry_run:
        cost, (bound, besides) = session.estimate(), estimates
        memory = f"in about {cost.memory / 2**30:.2f} GiB of memory"
        say(f"Still to run: {bound}{cost.evaluations:,} network evaluations, {memory}.")
        say(f"Expected time on this device: {bound}{duration(cost.seconds / device['hosts'])}, besides {besides}.")
        return
    with meter(unit) as progress:
        session.execute(progress.begin)
    if hosts.leads():
        report(session.folder.path)


def _run(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, dry_run: bool) -> None:
    from jaxpure.runs.parsing import parse_study
    from jaxpure.runs.runner import Run

    given = {name: value for name, value in flags.items() if value not in (None, [])}
    for name in given.keys() & EVALUATION.keys() - {"step"}:
        raise InputError(f"--{name.replace('_', '-')} belongs to evaluations, and this study has no [evaluate].")
    if "purifier" in given:
        given["purifier"], *more = given["purifier"]
        if more:
            raise InputError("An experiment follows one purifier. Give each its own --out.")
    study = parse_study(content, {study_key(name): value for name, value in given.items()})
    cluster.join()
    _carry_out(Run(study, out), "evaluations", dry_run, ("", "compiling and attacks"))


def _evaluate(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, dry_run: bool) -> None:
    from jaxpure.runs.evaluation import parse_evaluation
    from jaxpure.runs.evaluator import Evaluator

    settings = parse_evaluation(content, {name: value or None for name, value in flags.items()})
    cluster.join()
    _carry_out(Evaluator(settings, out), "passes", dry_run, ("up to ", "compiling and checks of candidates"))


def experiment_command(name: str) -> Callable[..., None]:
    """The command for one experiment, with the flags that apply to it."""
    summary, left_out = _EXPERIMENTS[name]

    @with_flags(flag for flag in INPUTS | PAIRED | ATTACKED | SECTIONS.get(name, {}) if flag not in left_out)
    def command(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
        tangent = (flags.get("method") or "").lower() == "tangent"
        _run({name: {}} | ({"coupling": "shared"} if tangent else {}), flags, out or Path("runs", name), dry_run)

    command.__doc__ = summary
    return command


EXPERIMENT_COMMANDS = {name: experiment_command(name) for name in _EXPERIMENTS}


@with_flags(INPUTS | ATTACKED | EVALUATION)
def evaluate(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Measure robust accuracy. Purifiers, attacks and gradients may be lists, or package.module:name for a purifier."""
    _evaluate({}, flags, out or Path("runs", "evaluate"), dry_run)


@with_flags(ALL)
def run(
    study: Annotated[str, typer.Argument(help="A TOML file, or 'paper' for the whole paper.")],
    out: Out = None,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Run a study. Flags override the file; the same command resumes."""
    from jaxpure.runs.parsing import read_study

    content = read_study(study)
    carry_out = _evaluate if "evaluate" in map(str.lower, content) else _run
    carry_out(content, flags, out or Path("runs", Path(study).stem), dry_run)


@with_flags(["score", "images", "stride", "seed", "precision", "batch"])
def demo(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Preview every experiment on the real ddpm-cifar10 model, in minutes, with nothing to configure."""
    import jax

    from jaxpure.runs.parsing import read_study

    cluster.join()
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
    for warning in built.warnings:
        say(f"Warning: {warning}")
    if built.preview:
        say("This is a preview: few images and long steps. 'jaxpure run paper' is the whole study.")
    say(f"Report: {built.page.absolute()}")
