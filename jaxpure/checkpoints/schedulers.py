"""Whether a diffusers scheduler says that its network was trained on our noise schedule."""

from pathlib import Path

import numpy as np

from jaxpure import files
from jaxpure.errors import InputError

SCHEDULE = "noise prediction under linear β from 0.0001 to 0.02 in 1,000 steps"

_SOLVERS = (
    "DDPM DDPMParallel DDIM DDIMParallel PNDM DEISMultistep UniPCMultistep DPMSolverMultistep DPMSolverSinglestep "
    "EulerDiscrete EulerAncestralDiscrete LMSDiscrete HeunDiscrete KDPM2Discrete KDPM2AncestralDiscrete RePaint"
)
_ON_BETAS = [f"{solver}Scheduler" for solver in _SOLVERS.split()]
"""They differ in how they sample, and all take a network that was trained on the β of their configuration."""
_LINEAR = {"beta_schedule": "linear", "beta_start": 0.0001, "beta_end": 0.02}
_IF_GIVEN = {
    "prediction_type": "epsilon",
    "predict_epsilon": True,
    "num_train_timesteps": 1000,
    "timesteps": 1000,
    "rescale_betas_zero_snr": False,
    "use_flow_sigmas": False,
    "timestep_type": "discrete",
}


def _is_linear(betas: object) -> bool:
    is_list = isinstance(betas, list) and len(betas) == 1000 and all(isinstance(beta, float) for beta in betas)
    return is_list and np.allclose(np.array(betas), np.linspace(0.0001, 0.02, 1000), rtol=1e-5, atol=0)


def check_scheduler(path: Path) -> None:
    """Refuse a `scheduler_config.json` that is not known to mean `SCHEDULE`."""
    saved = files.read_json(path)
    supported = f"Only {SCHEDULE} is supported."
    if saved.get("_class_name") not in _ON_BETAS:
        raise InputError(f"{path} is of the class {saved.get('_class_name')}. {supported}")
    betas = saved.get("trained_betas")
    if betas is not None and not _is_linear(betas):
        raise InputError(f"{path} has trained_betas of its own. {supported}")
    wanted = {key: value for key, value in _IF_GIVEN.items() if saved.get(key) is not None}
    for key, value in (wanted | (_LINEAR if betas is None else {})).items():
        if saved.get(key) != value:
            raise InputError(f"{path} has {key} = {saved.get(key)!r}. {supported}")
