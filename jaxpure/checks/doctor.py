"""`jaxpure doctor`: does this device compute correctly in each precision, and which kernels are fastest on it?

This process never starts JAX. Each trial runs in its own process, so that it has the device to itself.
"""

import concurrent.futures
import dataclasses
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpure.checks import trials
from jaxpure.checks.isolation import ProcessFailed, isolated
from jaxpure.devices.accelerators import jax_build
from jaxpure.errors import RunError
from jaxpure.kernels.choice import KERNELS, Kernels, candidates
from jaxpure.kernels.winners import keep_winners
from jaxpure.models.precisions import PRECISIONS
from jaxpure.storage import files

FORMAT = 1
SECONDS = 170.0
"""The time limit for all trials together. Of three minutes, it leaves ten seconds for start-up and for writing."""
_TRIAL_SECONDS = 60.0
_MARGIN = 1.03
"""The speed-up by which other kernels must beat the default, since a smaller one may be timing noise."""
_VARIABLES = ("JAX_", "XLA_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "LD_LIBRARY_PATH")


class Errors(NamedTuple):
    """The relative L2 errors of a trial, against float32 on the CPU."""

    network: float
    gradient: float
    chain: float


# In half precision, five times what its rounding gives on a CPU. In float32, a fifth of what float16's mantissa gives,
# which is also that of TF32.
TOLERANCES = {
    "float32": Errors(1e-4, 3e-4, 5e-5),
    "bfloat16": Errors(2e-2, 5e-2, 8e-3),
    "float16": Errors(3e-3, 8e-3, 1.2e-3),
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """The result of running the test network in one precision with one set of kernels.

    `verdict` is "right" (within the tolerances), "wrong" (outside them), "failed", "out of time" or "reference". Only
    a trial that `is_sound` has a speed.
    """

    precision: str
    kernels: Kernels
    verdict: str
    errors: Errors | None = None
    evaluations_per_s: float | None = None
    problem: str | None = None
    log: str = ""

    @property
    def is_sound(self) -> bool:
        """Whether the trial's outputs are within the tolerances, or are the reference."""
        return self.verdict in ("right", "reference")

    def as_json(self) -> dict[str, Any]:
        """The trial as doctor.json stores it. An error that is not finite becomes None, since JSON has no NaN."""
        errors = self.errors and {key: x if np.isfinite(x) else None for key, x in self.errors._asdict().items()}
        return vars(self) | {"errors": errors, "tolerances": TOLERANCES[self.precision]._asdict()}


class Diagnosis(NamedTuple):
    """The doctor's results. `winners` are the fastest kernels in the survey's precision, or None if undecided."""

    survey: trials.Survey
    trials: list[Trial]
    winners: Kernels | None

    @property
    def unsound_precisions(self) -> list[str]:
        """The precisions that did not pass their trial on XLA's own operations."""
        return [trial.precision for trial in self.trials if not (trial.kernels or trial.is_sound)]


def _errors(found: trials.Outputs, expected: trials.Outputs) -> Errors:
    return Errors(*(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, expected, strict=True)))


def _trial(precision: str, kernels: Kernels, expected: trials.Outputs, deadline: float) -> Trial:
    if (seconds := min(_TRIAL_SECONDS, deadline - time.monotonic())) <= 0:
        return Trial(precision, kernels, "out of time", problem="the trial was not started")
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        try:
            outputs, speed = isolated(trials.run_trial, precision, kernels, seconds=seconds, log=Path(log.name))
        except (ProcessFailed, TimeoutError) as error:
            verdict = "failed" if isinstance(error, ProcessFailed) else "out of time"
            return Trial(precision, kernels, verdict, problem=str(error)[:2000], log=log.read()[-4000:])
    errors = _errors(outputs, expected)
    if all(error <= most for error, most in zip(errors, TOLERANCES[precision], strict=True)):
        return Trial(precision, kernels, "right", errors, speed)
    return Trial(precision, kernels, "wrong", errors)


def _fastest_per_part(done: list[Trial]) -> Kernels:
    """For each part of the network, the fastest kernel that beat `done[0]`, the trial without kernels."""
    plain, *others = (trial.evaluations_per_s or 0 for trial in done)
    ranked = sorted((speed, trial.kernels[0]) for speed, trial in zip(others, done[1:], strict=True) if speed > plain)
    return tuple(sorted({KERNELS[name].part: name for _, name in ranked}.values()))


def winners_among(done: list[Trial], default: Kernels) -> Kernels | None:
    """The fastest kernels among one precision's trials. The default stays unless it is unsound or clearly beaten."""
    if any(trial.kernels == default and trial.verdict == "out of time" for trial in done):
        return None
    merit = {
        t.kernels: t.evaluations_per_s * (_MARGIN if t.kernels == default else 1) for t in done if t.evaluations_per_s
    }
    return max(merit, key=merit.__getitem__, default=None)


def _all_trials(survey: trials.Survey, reference: tuple[trials.Outputs, float], deadline: float) -> Iterator[Trial]:
    """Run and yield every trial. The configurations that commands use by default go first, in case time runs out."""
    expected, on_cpu, own = reference[0], survey.device["platform"] == "cpu", survey.precision
    alone = [(own, (name,)) for name in candidates(survey.device["platform"], own)]
    first = [(own, ()), (own, survey.kernels), *((precision, ()) for precision in PRECISIONS)]
    of_own = []
    for precision, kernels in dict.fromkeys(first + alone):
        if on_cpu and (precision, kernels) == ("float32", ()):
            trial = Trial(precision, kernels, "reference", evaluations_per_s=reference[1])
        else:
            trial = _trial(precision, kernels, expected, deadline)
        of_own += [trial] if precision == own else []
        yield trial
    if len(together := _fastest_per_part(of_own)) > 1:
        yield _trial(own, together, expected, deadline)


def diagnose(out: Path, surveyed: Callable[[trials.Survey], None], tried: Callable[[Trial], None]) -> Diagnosis:
    """Run the trials and cache which kernels are fastest. doctor.json in `out` is rewritten after each stage."""
    deadline, done = time.monotonic() + SECONDS, []
    report: dict[str, Any] = {
        "format": FORMAT,
        "system": platform.platform(),
        "jax_build_for_the_hardware": jax_build(),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
    }

    def note(**facts: Any) -> None:
        report.update(facts)
        files.write_json(out / "doctor.json", report)

    note()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        on_the_cpu = pool.submit(isolated, trials.reference, seconds=SECONDS)
        try:
            survey = isolated(trials.survey, seconds=_TRIAL_SECONDS)
            note(**survey._asdict())
            surveyed(survey)
            reference = on_the_cpu.result()
        except (RunError, TimeoutError) as error:
            note(problem=str(error))
            raise RunError(
                f"The checks could not begin: {error}\nIf you report this as a bug, attach {out / 'doctor.json'}."
            ) from None
    for trial in _all_trials(survey, reference, deadline):
        done.append(trial)
        note(trials=[each.as_json() for each in done])
        tried(trial)
    winners = winners_among([trial for trial in done if trial.precision == survey.precision], survey.kernels)
    if winners is not None:
        keep_winners(survey.device["kind"], survey.precision, winners, survey.kernels)
    note(winners=winners)
    return Diagnosis(survey, done, winners)
