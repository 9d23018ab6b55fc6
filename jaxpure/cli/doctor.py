"""The command that checks this device and chooses its fastest kernels."""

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
    say("Each row tests a reduced DDPM++ with random weights. The columns network, gradient and chain are the relative")
    say("L2 errors of its output, its input gradient and a short purification, compared with float32 on the CPU.\n")
    say(_ROW.format("precision", "kernels", "network", "gradient", "chain", "evaluations/s", "verdict"))


def _show_trial(trial: "Trial") -> None:
    errors = [f"{error:.1e}" for error in trial.errors] if trial.errors else [""] * 3
    speed = f"{trial.evaluations_per_s:,.1f}" if trial.evaluations_per_s else ""
    verdict = f"{trial.verdict}: {trial.problem.splitlines()[0][:160]}" if trial.problem else trial.verdict
    say(_ROW.format(trial.precision, _named(trial.kernels), *errors, speed, verdict))


def doctor(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder to write the results into, as doctor.json.")
    ] = Path(),
) -> None:
    """Check that this device computes correctly in each precision, and find its fastest kernels.

    The command compares a small network with float32 on the CPU. It works offline and ends within three minutes.

    The fastest correct kernels are cached, and new runs on this kind of device use them.
    """
    from jaxpure.checks.doctor import diagnose

    refuse_unwritable(out)
    with doing("Compiling and trying the kernels"):
        found = diagnose(out, _show_survey, _show_trial)
    if found.winners is None:
        say("\nThe trials did not determine the fastest kernels, so the choice of kernels is unchanged.")
    else:
        say(
            f"\nNew runs in {found.survey.precision} on this kind of device will use these kernels: "
            f"{_named(found.winners)}."
        )
    if any(trial.verdict == "out of time" for trial in found.trials):
        say("Some trials ran out of time. Compiled programs are cached, so running the command again may finish them.")
    say(f"Details, to attach to a bug report: {(out / 'doctor.json').absolute()}")
    if found.unsound_precisions:
        raise RunError(
            f"This device did not pass the check in {', '.join(found.unsound_precisions)}. "
            "The verdict column of the table gives the reason."
        )
