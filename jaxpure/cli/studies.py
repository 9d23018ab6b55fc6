"""The commands that fill a run folder: an experiment, an evaluation, a study file or the demo."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxpure.attacks.settings import PGDSettings
from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import Command, given, with_flags
from jaxpure.errors import InputError
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.runs.progress import duration, meter
from jaxpure.runs.start import start
from jaxpure.runs.study_files import read_study, shipped_studies
from jaxpure.settings import Setting, declared
from jaxpure.study.settings import CLASSIFIER_SETTINGS, EXPERIMENTS, Experiment, Study

if TYPE_CHECKING:
    from jaxpure.runs.run import Run

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/ and the study's name.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Give evaluations, memory and time, and write nothing.")]


def _flags_of(experiment: type[Experiment]) -> dict[str, Setting]:
    """The experiment's own settings, and those that all share, so that one line of flags serves every command."""
    settings = declared(Study) | declared(experiment) | declared(PGDSettings)
    left_out = ["preview", "step", "accuracy_sampler"]
    # Repeatable, so that a second purifier is refused and does not replace the first.
    purifier = settings["purifier"]
    settings["purifier"] = dataclasses.replace(purifier, declaration=purifier.declaration._replace(repeatable=True))
    return {name: setting for name, setting in settings.items() if name not in left_out}


def _unused_by(experiment: type[Experiment]) -> list[str]:
    """Among the settings that all share."""
    unused = [] if experiment.attacks else [*CLASSIFIER_SETTINGS, *declared(PGDSettings)]
    unused += [] if experiment.has_control else ["control_images"]
    return unused + ([] if experiment.pairs_chains else ["coupling"])


_STUDY_FLAGS = {name: setting for kind in EXPERIMENTS.values() for name, setting in _flags_of(kind).items()}
_DEMO_FLAGS = ("score", "images", "stride", "seed", "precision", "batch", "deterministic")
_EVALUATION_FLAGS = declared(EvaluationSettings)


def _carry_out(run: "Run", dry_run: bool, *, unit: str, bound: str, not_timed: str) -> None:
    """`bound` goes before an estimate that is an upper one, and `not_timed` is what it leaves out."""
    from jaxpure.report.content import settings_display
    from jaxpure.runs import hosts

    if hosts.leads():
        settings = settings_display(run.description.as_json())
        show_table("Settings", settings.header, settings.rows)
    precisions = ", ".join(f"{work} in {name}" for work, name in run.description.precision.items())
    device = run.description.environment["device"]
    devices = f"{device['count']} x {device['kind']}" if device["count"] > 1 else device["kind"]
    say(f"On {devices}, {run.job.batch} states at a time: {precisions}.")
    if dry_run:
        cost = run.estimate()
        memory = f"in about {cost.memory / 2**30:.2f} GiB of memory"
        say(f"Still to run: {bound}{cost.evaluations:,} network evaluations, {memory}.")
        say(f"Expected time on this device: {bound}{duration(cost.seconds / device['hosts'])}, besides {not_timed}.")
        return
    with meter(unit) as progress:
        run.execute(progress.begin)
    if hosts.leads():
        report(run.folder.path)


def _parsed_study(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, *, shipped: bool) -> Study:
    from jaxpure.study.parsing import parse_study
    from jaxpure.study.run import as_begun

    flags = given(flags)
    for name in flags.keys() - _STUDY_FLAGS.keys() - declared(PGDSettings).keys():
        raise InputError(f"--{name.replace('_', '-')} belongs to evaluations, and this study has no [evaluate].")
    if "purifier" in flags:
        flags["purifier"], *more = flags["purifier"]
        if more:
            raise InputError("An experiment follows one purifier. Give each its own --out.")
    return parse_study(as_begun(content, out) if shipped else content, flags)


def _carry_out_study(study: Study, out: Path, dry_run: bool) -> None:
    from jaxpure.study.run import open_study

    _carry_out(open_study(study, out), dry_run, unit="evaluations", bound="", not_timed="compiling and attacks")


def _study(
    content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, dry_run: bool, *, shipped: bool = False
) -> None:
    study = _parsed_study(content, flags, out, shipped=shipped)
    start(deterministic=study.deterministic, shared=True)
    _carry_out_study(study, out, dry_run)


def _evaluation(content: Mapping[str, Any], flags: Mapping[str, Any], out: Path, dry_run: bool) -> None:
    from jaxpure.evaluation.parsing import parse_evaluation
    from jaxpure.evaluation.run import open_evaluation

    settings = parse_evaluation(content, {name: value for name, value in given(flags).items() if value != ""})
    start(deterministic=settings.deterministic, shared=True)
    not_timed = "compiling and checks of candidates"
    _carry_out(open_evaluation(settings, out), dry_run, unit="passes", bound="up to ", not_timed=not_timed)


def experiment_command(name: str) -> Command:
    """The command for one experiment."""

    @with_flags(_flags_of(EXPERIMENTS[name]).values(), hidden=_unused_by(EXPERIMENTS[name]))
    def command(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
        tangent = (flags.get("method") or "").lower() == "tangent"
        _study({name: {}} | ({"coupling": "shared"} if tangent else {}), flags, out or Path("runs", name), dry_run)

    command.__doc__ = EXPERIMENTS[name].__doc__
    return command


EXPERIMENT_COMMANDS = {name: experiment_command(name) for name in EXPERIMENTS}


@with_flags(_EVALUATION_FLAGS.values())
def evaluate(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Measure robust accuracy. Purifiers, attacks and gradients may be lists, or package.module:name for a purifier."""
    _evaluation({}, flags, out or Path("runs", "evaluate"), dry_run)


@with_flags((_EVALUATION_FLAGS | _STUDY_FLAGS).values(), show_defaults=False)
def run(
    study: Annotated[str, typer.Argument(help="A TOML file, or 'paper' for the whole paper.")],
    out: Out = None,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Run a study. Flags override the file; the same command resumes."""
    content, out = read_study(study), out or Path("runs", Path(study).stem)
    if "evaluate" in map(str.lower, content):
        _evaluation(content, flags, out, dry_run)
    else:
        _study(content, flags, out, dry_run, shipped=study.lower() in shipped_studies())


@with_flags([_STUDY_FLAGS[name] for name in _DEMO_FLAGS], show_defaults=False)
def demo(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Preview every experiment on the real ddpm-cifar10 model, in minutes, with nothing to configure."""
    import jax

    start(deterministic=bool(flags["deterministic"]), shared=True)
    name, out = "demo" if jax.default_backend() == "cpu" else "demo-accelerator", out or Path("runs", "demo")
    _carry_out_study(_parsed_study(read_study(name), flags, out, shipped=True), out, dry_run)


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
