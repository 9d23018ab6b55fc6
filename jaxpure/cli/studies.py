"""The commands that fill a run folder: an experiment, an evaluation, certificates, a study file or the demo."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxpure.api.kinds import read_tables
from jaxpure.api.parts import Part, build_study_report, check_later_parts, parse_parts
from jaxpure.attacks.settings import PGDSettings
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.cli.console import say, show_table
from jaxpure.cli.flags import Command, given, with_flags
from jaxpure.cli.report import show_report
from jaxpure.devices.start import start
from jaxpure.devices.stopping import stop_if_requested
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.runs.progress import duration, meter
from jaxpure.settings import Setting, declared
from jaxpure.storage.files import refuse_unwritable
from jaxpure.study.settings import CLASSIFIER_SETTINGS, EXPERIMENTS, Experiment, Study

if TYPE_CHECKING:
    from jaxpure.report.pages import Report
    from jaxpure.runs.run import Run

_OUT = "The run folder, in which the same command resumes. Default: runs/NAME, after the command or the study file."
_DRY_RUN = "Estimate the network evaluations, memory and time that the run needs, and write nothing."
Out = Annotated[Path | None, typer.Option(metavar="DIR", help=_OUT)]
DryRun = Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN)]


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
_EVALUATION_FLAGS = {name: setting for name, setting in declared(EvaluationSettings).items() if name != "preview"}
_CERTIFICATE_FLAGS = declared(CertificateSettings)


def _opened(part: Part) -> "Run":
    """Open a run, and show its settings."""
    from jaxpure.devices import hosts
    from jaxpure.report.content import settings_display

    run = part.open()
    stop_if_requested()
    if hosts.leads():
        shown = settings_display(run.description.as_json())
        show_table(f"Settings of {part.name}" if part.name else "Settings", shown.header, shown.rows)
    precisions = ", ".join(f"{work} in {name}" for work, name in run.description.inputs.precisions.items())
    device = run.description.environment["device"]
    devices = f"{device['count']} x {device['kind']}" if device["count"] > 1 else device["kind"]
    say(f"Running on {devices} with a batch size of {run.job.batch}. Precision: {precisions}.")
    return run


def _show_cost(parts: Sequence[Part]) -> None:
    import jax

    from jaxpure.runs.job import Estimate

    cost = Estimate.of_all([_opened(part).estimate() for part in parts])
    bound, memory = "up to " * parts[0].settings.stops_early, f"in about {cost.memory / 2**30:.2f} GiB of memory"
    say(f"Still to run: {bound}{cost.evaluations:,} network evaluations, {memory}.")
    time = duration(cost.seconds / jax.process_count())
    say(f"Expected time on this device: {bound}{time}, not counting {parts[0].kind.not_timed}.")


def _execute(part: Part) -> "Report | None":
    """Finish a run. The leading host writes its report."""
    from jaxpure.devices import hosts

    run = _opened(part)
    with meter(part.kind.unit_for(part.settings)) as progress:
        run.execute(progress.begin)
        stop_if_requested()
        return _written_report(part.folder) if hosts.leads() else None


def _run(study: str, flags: Mapping[str, Any], out: Path | None, dry_run: bool, *, started: bool = False) -> None:
    out = out or Path("runs", Path(study).stem)
    if not dry_run:
        refuse_unwritable(out)
    parts = parse_parts(read_tables(study, flags, out), given(flags), out)
    if not started:
        deterministic = any(part.settings.deterministic for part in parts)
        start(deterministic=deterministic, shared=True, in_torch=any(part.settings.in_torch for part in parts))
    if dry_run:
        _show_cost(parts)
        return
    check_later_parts(parts)
    *_, built = map(_execute, parts)
    if built:
        show_report(build_study_report(parts, out) if parts[0].name else built)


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
    """Measure the robust accuracy of purifiers under attack, and check that each attack was strong enough.

    Every purifier meets every attack. Both may be built in, or your own code, given as package.module:name.
    """
    _run("evaluate", flags, out, dry_run)


@with_flags(_CERTIFICATE_FLAGS.values())
def certify(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Certify an L2 radius for each image, by denoised smoothing."""
    _run("certify", flags, out, dry_run)


@with_flags((_CERTIFICATE_FLAGS | _EVALUATION_FLAGS | _STUDY_FLAGS).values(), show_defaults=False)
def run(
    study: Annotated[str, typer.Argument(help="A TOML study file, or 'paper' for the whole amplification study.")],
    out: Out = None,
    dry_run: DryRun = False,
    **flags: Any,
) -> None:
    """Run the experiments or evaluations that a study file describes. Flags override the file's settings."""
    _run(study, flags, out, dry_run)


@with_flags([_STUDY_FLAGS[name] for name in _DEMO_FLAGS], show_defaults=False)
def demo(out: Out = None, dry_run: DryRun = False, **flags: Any) -> None:
    """Preview the amplification study and two robust accuracies, in minutes and with nothing to configure.

    The study runs on the real ddpm-cifar10 model. The robust accuracies use small networks that come with jaxpure, and
    are written to the subfolder robustness.
    """
    import jax

    from jaxpure.devices import hosts

    start(deterministic=bool(flags["deterministic"]), shared=True)
    name = "demo" if jax.default_backend() == "cpu" else "demo-accelerator"
    out = out or Path("runs", "demo")
    _run(name, flags, out, dry_run, started=True)
    _run("demo-robustness", {**flags, "stride": None}, out / "robustness", dry_run, started=True)
    if not dry_run and hosts.leads():
        say(f"Report of the amplification study: {(out / 'report.html').absolute()}")


def _written_report(folder: Path) -> "Report":
    from jaxpure.report.build import build_report

    return build_report(folder)
