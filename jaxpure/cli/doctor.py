"""The command that checks and tunes this device."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxpure.activity import doing
from jaxpure.cli.console import say
from jaxpure.errors import RunError
from jaxpure.storage.files import refuse_unwritable

if TYPE_CHECKING:
    from jaxpure.checks.doctor import Trial
    from jaxpure.checks.trials import Survey

_ROW = "{:10}{:17}{:>9}{:>10}{:>9}{:>15}  {}"


def _named(kernels: tuple[str, ...]) -> str:
    return " + ".join(kernels) or "plain"


def _show_survey(survey: "Survey") -> None:
    if survey.warning:
        say(survey.warning)
    say(", ".join(f"{name} {version}" for name, version in survey.versions.items()))
    device = survey.device
    say(f"{device['count']} x {device['kind']}, with {device['memory_bytes'] / 2**30:.1f} GiB of memory for JAX")
    say("A reduced DDPM++ with random weights. Errors are relative L2, against float32 on the CPU.\n")
    say(_ROW.format("precision", "kernels", "network", "gradient", "chain", "evaluations/s", "verdict"))


def _show_trial(trial: "Trial") -> None:
    errors = [f"{error:.1e}" for error in trial.errors] if trial.errors else [""] * 3
    speed = f"{trial.evaluations_per_s:,.1f}" if trial.evaluations_per_s else ""
    verdict = f"{trial.verdict}: {trial.problem.splitlines()[0][:160]}" if trial.problem else trial.verdict
    say(_ROW.format(trial.precision, _named(trial.kernels), *errors, speed, verdict))


def doctor(out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write doctor.json.")] = Path()) -> None:
    """Check this device against the CPU and find its fastest kernels, offline and within three minutes."""
    from jaxpure.checks.doctor import diagnose

    refuse_unwritable(out)
    with doing("Compiling and trying the kernels"):
        found = diagnose(out, _show_survey, _show_trial)
    if found.winners is None:
        say("\nThe trials did not decide, so the choice of kernels stays as it was.")
    else:
        say(f"\nNew runs in {found.survey.precision} on this kind of device take: {_named(found.winners)}.")
    if any(trial.verdict == "out of time" for trial in found.trials):
        say("What was compiled is cached, so a second call may get further.")
    say(f"For a bug report: {(out / 'doctor.json').absolute()}")
    if found.unsound_precisions:
        raise RunError(f"This device was not shown to be right in {', '.join(found.unsound_precisions)}.")
