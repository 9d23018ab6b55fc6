"""Parsing a noise schedule such as `cosine:steps=4000`, and checking that a network can have been trained on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.settings import PREDICTIONS
from jaxpure.errors import InputError, choose
from jaxpure.models.schedules import CONTINUOUS, CURVES, RAMPS, Schedule
from jaxpure.names import Named
from jaxpure.settings import Range, Settings, proper_keys, setting

MAX_TABLE = 100_000
_BETA = Range(0, 1, open_low=True, open_high=True)


@dataclasses.dataclass(kw_only=True)
class _CurveOptions(Settings):
    steps: int = setting(1000, "The number of steps of the noise schedule.", within=Range(2, MAX_TABLE))
    zero_snr: bool = setting(False, "Whether the schedule was rescaled to end at a signal-to-noise ratio of zero.")


@dataclasses.dataclass(kw_only=True)
class _RampOptions(_CurveOptions):
    beta_start: float = setting(0.0001, "The value of β at the first step of the schedule.", within=_BETA)
    beta_end: float = setting(0.02, "The value of β at the last step of the schedule.", within=_BETA)


def require_growing_noise(schedule: Schedule) -> Schedule:
    """Return the schedule after checking that its noise grows at every step, as a look-up by noise level needs."""
    with np.errstate(all="ignore"):
        ratios = schedule.log_ratios()
    if not (len(ratios) > 1 and np.isfinite(ratios).all() and (np.diff(ratios) > 0).all()):
        raise InputError(f"the schedule {schedule} cannot be used, because its noise does not increase at every step.")
    return schedule


def schedule_named(name: str, options: Mapping[str, Any]) -> Schedule:
    """The schedule of that name. The values of its options may be strings."""
    name = choose("schedule", name.replace("_", "-"), [*RAMPS, *CURVES, *CONTINUOUS])
    if name in CONTINUOUS:
        if options:
            raise InputError(f"The schedule {name} does not accept any options. Give its name alone.")
        return Schedule(name)
    kind = _RampOptions if name in RAMPS else _CurveOptions
    given = proper_keys(name, options, kind)
    if isinstance(flag := given.get("zero_snr"), str):
        given["zero_snr"] = choose("zero_snr", flag, ("true", "false")) == "true"
    schedule = Schedule(name, **vars(kind(**given)))
    is_ddpms = (name, schedule.steps) == ("linear", 1000)
    if name in RAMPS and not (is_ddpms or {"beta_start", "beta_end"} <= given.keys()):
        raise InputError(
            f"The schedule {name} with {schedule.steps:,} steps needs both beta_start and beta_end. Give the values "
            "that the model was trained with."
        )
    return require_growing_noise(schedule)


def parse_schedule(text: str, steps: int = 1000) -> Schedule:
    """Parse the schedule that a user wrote. `steps` is the default length of a curve, such as `cosine`."""
    named = Named.parse(text)
    name, options = named.source, named.options
    return schedule_named(name, {"steps": steps} | options if name.lower() in CURVES else options)


def refuse_fixed_prediction(schedule: Schedule, prediction: str) -> None:
    """Raise an `InputError` if a continuous schedule is combined with any prediction other than "noise"."""
    if schedule.name in CONTINUOUS and prediction != "noise":
        raise InputError(
            f"The schedule {schedule} already determines what the network predicts. Leave out --prediction."
        )


def with_schedule(model: Model, text: str | None, prediction: str | None) -> Model:
    """The score model with its schedule, its prediction or both replaced. None keeps the model's own."""
    assert model.schedule is not None
    own = model.schedule
    schedule = own if text is None else parse_schedule(text, own.steps)
    schedule = dataclasses.replace(schedule, prediction=choose("prediction", prediction or own.prediction, PREDICTIONS))
    usual = model.network.usual_schedule().name
    if usual in CONTINUOUS and schedule.name != usual:
        raise InputError(
            f"{model.source} is conditioned on the noise level instead of a timestep, so its schedule must be "
            f"{usual}, not {schedule}."
        )
    if {"edm": "edm", "ve": "ncsnpp"}.get(schedule.name, model.architecture) != model.architecture:
        raise InputError(
            f"The schedule {schedule} cannot be set on {model.source} ({model.architecture}), because that schedule "
            "is supported only for another architecture."
        )
    refuse_fixed_prediction(schedule, schedule.prediction)
    given = [key for key, value in {"schedule": text, "prediction": prediction}.items() if value is not None]
    return model.with_known(*given, schedule=schedule)
