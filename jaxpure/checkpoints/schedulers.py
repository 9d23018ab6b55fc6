"""Reading the noise schedule that a network was trained on from the configuration of a diffusers scheduler."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxpure.checkpoints.pipelines import pipeline_folders
from jaxpure.checkpoints.schedule_options import MAX_TABLE, require_growing_noise, schedule_named
from jaxpure.errors import InputError
from jaxpure.models.schedules import CURVES, RAMPS, Schedule
from jaxpure.storage import files

_SOLVERS = (
    "DDPM DDPMParallel DDIM DDIMParallel PNDM DEISMultistep UniPCMultistep DPMSolverMultistep DPMSolverSinglestep "
    "EulerDiscrete EulerAncestralDiscrete LMSDiscrete HeunDiscrete KDPM2Discrete KDPM2AncestralDiscrete RePaint"
)
_BETA_SCHEDULERS = [f"{solver}Scheduler" for solver in _SOLVERS.split()]
"""These schedulers sample differently, but all use a network that was trained on the β of their configuration."""
_OTHER_DEFAULT_ENDS = ("HeunDiscreteScheduler", "KDPM2DiscreteScheduler", "KDPM2AncestralDiscreteScheduler")
_NAMES = {name.replace("-", "_"): name for name in RAMPS | CURVES if name != "cosine"} | {"squaredcos_cap_v2": "cosine"}
_PREDICTIONS = {"epsilon": "noise", "v_prediction": "v", "sample": "x0"}
_ACCEPTED_VALUES: dict[str, list[Any]] = {
    "use_flow_sigmas": [False],
    "timestep_type": ["discrete"],
    "prediction_type": list(_PREDICTIONS),
}


def _schedule_from_betas(betas: Any, zero_snr: bool) -> Schedule:
    is_list = isinstance(betas, list) and 2 <= len(betas) <= MAX_TABLE
    if not (is_list and all(isinstance(beta, int | float) and 0 < beta <= 1 for beta in betas)):
        raise InputError(f"trained_betas must be a list of 2 to {MAX_TABLE:,} numbers, each above 0 and at most 1.")
    if len(betas) == 1000 and np.allclose(betas, np.linspace(0.0001, 0.02, 1000), rtol=1e-5, atol=0):
        return Schedule(zero_snr=zero_snr)
    return require_growing_noise(Schedule("table", len(betas), zero_snr=zero_snr, betas=tuple(map(float, betas))))


def _noise_levels(saved: dict[str, Any]) -> Schedule:
    zero_snr = bool(saved.get("rescale_betas_zero_snr"))
    if "trained_betas" in saved:
        return _schedule_from_betas(saved["trained_betas"], zero_snr)
    name = _NAMES.get(str(saved.get("beta_schedule", "linear")))
    if name is None:
        raise InputError(
            f"beta_schedule = {saved.get('beta_schedule')!r} is not supported. Accepted: {', '.join(_NAMES)}."
        )
    start, end = (0.00085, 0.012) if saved["_class_name"] in _OTHER_DEFAULT_ENDS else (0.0001, 0.02)
    ends = {key: saved.get(key, value) for key, value in (("beta_start", start), ("beta_end", end)) if name in RAMPS}
    steps = saved.get("num_train_timesteps", saved.get("timesteps", 1000))
    return schedule_named(name, {"steps": steps, "zero_snr": zero_snr, **ends})


def read_scheduler(path: Path) -> Schedule:
    """The schedule of a `scheduler_config.json`. An unsupported scheduler raises an `InputError`."""
    saved = {key: value for key, value in files.read_json(path).items() if value is not None}
    supported = "Only schedulers with a discrete table of β values are supported, with noise, v or x₀ prediction."
    if saved.get("_class_name") not in _BETA_SCHEDULERS:
        raise InputError(f"{path} describes a scheduler of the class {saved.get('_class_name')}. {supported}")
    for key, accepted in _ACCEPTED_VALUES.items():
        if key in saved and saved[key] not in accepted:
            raise InputError(f"{path} has {key} = {saved[key]!r}. {supported}")
    # Before diffusers 0.10, predict_epsilon held the prediction type.
    prediction = _PREDICTIONS[saved.get("prediction_type", "epsilon")] if saved.get("predict_epsilon", True) else "x0"
    try:
        return dataclasses.replace(_noise_levels(saved), prediction=prediction)
    except InputError as error:
        raise InputError(f"In {path}, {error}") from None


def scheduler_beside(weights: Path) -> Schedule | None:
    """The schedule of the diffusers folder that holds the weights, or None if the folder has no scheduler."""
    own, *above = pipeline_folders(weights)
    places = [own, *(folder / "scheduler" for folder in (own, *above))]
    paths = [path for place in places if (path := place / "scheduler_config.json").is_file()]
    found = {read_scheduler(path) for path in paths}
    if len(found) > 1:
        raise InputError(
            f"{' and '.join(map(str, paths))} give different noise schedules. Keep only the file with the schedule "
            "that the model was trained on."
        )
    return found.pop() if found else None
