"""Where a study's settings depart from the paper's."""

from collections.abc import Mapping
from typing import Any

from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.settings import as_text, same_value
from jaxpure.study.settings import ACCURACY_EXPERIMENTS, Damping, Horizon, Injection, Study, Trajectory

_DEFAULTS = Study(trajectory=Trajectory(), injection=Injection(), horizon=Horizon(), damping=Damping()).flat()
_NOT_STATED = (
    *("mean", "std", "image_size", "ema", "labels", "label_column", "first_label", "class_order", "crop"),
    *("offset", "subset_seed", "seed", "precision", "batch", "deterministic", "preview"),
)
_PAPER = {key: value for key, value in _DEFAULTS.items() if key not in _NOT_STATED} | {
    "score": "checkpoint_8.pth",
    "classifier": "a classifier with 94.6% clean accuracy",
    "purifier": "diffusion",
    "accuracy_sampler": "euler",
    "coupling": "shared",
    "control_images": 0,
    "classes": "all",
}


def departures(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each setting that departs from the paper to a remark with the paper's value."""
    found = {}
    for key, value in settings.items():
        stated = _PAPER.get(key, value)
        if key.startswith("sensitivity."):
            found[key] = "* not in the paper"
        elif not (value is None or same_value(value, stated) or (key == "score" and value.endswith(stated))):
            found[key] = f"* paper: {as_text(stated)}"
    return found


def unlike_paper(experiment: str, settings: Mapping[str, Any], data_sha256: str) -> list[str]:
    """The settings in which an experiment differs so much from the paper's that the paper's values do not apply.

    The networks and the number of images may differ. Horizons, ε and dampings are matched row by row.
    """
    takes_own = experiment in ACCURACY_EXPERIMENTS and settings.get("accuracy_sampler")
    deciding = ["purifier", "accuracy_sampler" if takes_own else "sampler", "stride", "classes"]
    deciding += ["injection.positions"] if experiment == "injection" else [k for k in _PAPER if k.startswith("attack.")]
    unlike = [key for key in deciding if key in departures(settings)]
    return unlike if data_sha256 == CIFAR10_TEST else [*unlike, "data"]
