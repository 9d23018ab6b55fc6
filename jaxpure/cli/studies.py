"""The commands that fill a run folder: an experiment, an evaluation, certificates, a study file or the demo."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxpure.api.kinds import kind_of, read_tables
from jaxpure.attacks.settings import PGDSettings
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import Command, given, with_flags
from jaxpure.devices.start import start
from jaxpure.devices.stopping import stop_if_requested
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.runs.progress import duration, meter
from jaxpure.settings import Setting, declared
from jaxpure.storage.files import refuse_unwritable
from jaxpure.study.settings import CLASSIFIER_SETTINGS, EXPERIMENTS, Experiment, Study

if TYPE_CHECKING:
    from jaxpure.report.build import Report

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
    """The shared settings that this experiment does not use."""
    unused = [] if experiment.attacks else [*CLASSIFIER_SETTINGS, *declared(PGDSettings)]
    unused += [] if experiment.has_control else ["control_images"]
    return unused + ([] if experiment.pairs_chains else ["coupling"])


_STUDY_FLAGS = {name: setting for kind in EXPERIMENTS.values() for name, setting in _flags_of(kind).items()}
_DEMO_FLAGS = ("score", "images", "stride", "seed", "precision", "batch", "deterministic")
_EVALUATION_FLAGS, _CERTIFICATE_FLAGS = declared(EvaluationSettings), declared(CertificateSettings)


def _run(study: str, flags: Mapping[str, Any], out: Path | None, dry_run: bool, *, started: bool = False) -> None:
    from jaxpure.devices import hosts
    from jaxpure.report.content import settings_display

    out = out or Path("runs", Path(study).stem)
    if not dry_run:
        refuse_unwritable(out)
    kind = kind_of(content := read_tables(study, flags, out))
    settings = kind.parse(content, given(flags), out)
    if not started:
        start(deterministic=settings.deterministic, shared=True, in_torch=settings.in_torch)
    run = kind.open(settings, out)
    stop_if_requested()
    if hosts.leads():
        shown = settings_display(run.description.as_json())
        show_table("Settings", shown.header, shown.rows)
    precisions = ", ".join(f"{work} in {name}" for work, name in run.description.inputs.precisions.items())
    device = run.description.environment["device"]
    devices = f"{device['count']} x {device['kind']}" if device["count"] > 1 else device["kind"]
    say(f"On {devices}, {run.job.batch} states at a time: {precisions}.")
    if dry_run:
        cost, bound = run.estimate(), "up to " if settings.stops_early else ""
        memory = f"in about {cost.memory / 2**30:.2f} GiB of memory"
        say(f"Still to run: {bound}{cost.evaluations:,} network evaluations, {memory}.")
        time = duration(cost.seconds / device["hosts"])
        say(f"Expected time on this device: {bound}{time}, besides {kind.not_timed}.")
        return
    with meter(kind.unit_for(settings)) as progress:
        run.execute(progress.begin)
        stop_if_requested()
        built = _written_report(run.folder.path) if hosts.leads() else None
    if built:
        _show_report(built)


def experiment_command(name: str) -> Command:
    """The command for one experiment."""

    @with_flags(_flags_of(EXPERIMENTS[name]).values(), hidden=_unused_by(EXPERIMENTS[name]))
    def command(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
        _run(name, flags, out, dry_run)

    command.__doc__ = EXPERIMENTS[name].__doc__
    return command


EXPERIMENT_COMMANDS = {name: experiment_command(name) for name in EXPERIMENTS}


@with_flags(_EVALUATION_FLAGS.values())
def evaluate(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Measure robust accuracy. Purifiers and attacks may be lists, and your own: package.module:name."""
    _run("evaluate", flags, out, dry_run)


@with_flags(_CERTIFICATE_FLAGS.values())
def certify(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Certify an L2 radius for each image, by denoised smoothing."""
    _run("certify", flags, out, dry_run)


@with_flags((_CERTIFICATE_FLAGS | _EVALUATION_FLAGS | _STUDY_FLAGS).values(), show_defaults=False)
def run(
    study: Annotated[str, typer.Argument(help="A TOML file, or 'paper' for the whole paper.")],
    out: Out = None,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Run a study. Flags override the file; the same command resumes."""
    _run(study, flags, out, dry_run)


@with_flags([_STUDY_FLAGS[name] for name in _DEMO_FLAGS], show_defaults=False)
def demo(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Preview every experiment on the real ddpm-cifar10 model, in minutes, with nothing to configure."""
    import jax

    start(deterministic=bool(flags["deterministic"]), shared=True)
    name = "demo" if jax.default_backend() == "cpu" else "demo-accelerator"
    _run(name, flags, out or Path("runs", "demo"), dry_run, started=True)


def report(folder: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Make the tables, figures and page again from a run's records."""
    _show_report(_written_report(folder))


def _written_report(folder: Path) -> "Report":
    from jaxpure.report.build import build_report

    return build_report(folder)


def _show_report(built: "Report") -> None:
    for finding in built.findings:
        say(f"- {finding}")
    for table in built.summaries:
        show_table(table.title, table.header, table.rows)
        if table is built.summaries[0] and table.notes:
            say(" ".join(table.notes))
    for warning in built.warnings:
        say(f"Warning: {warning}")
    if built.preview:
        say("This is a preview: few images and long steps. 'jaxpure run paper' is the whole study.")
    say(f"Report: {built.page.absolute()}")
