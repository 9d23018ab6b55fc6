"""Where a study's settings depart from the paper's."""

from collections.abc import Mapping
from typing import Any

from jaxpure.settings import as_text
from jaxpure.study.settings import Damping, Horizon, Injection, Study, Trajectory

_DEFAULTS = Study(trajectory=Trajectory(), injection=Injection(), horizon=Horizon(), damping=Damping()).flat()
_NOT_STATED = ("mean", "std", "image_size", "offset", "subset_seed", "seed", "precision", "batch", "preview", "crop")
_PAPER = {key: value for key, value in _DEFAULTS.items() if key not in _NOT_STATED} | {
    "score": "checkpoint_8.pth",
    "classifier": "one with 94.6% clean accuracy",
    "purifier": "diffusion",
    "accuracy_sampler": "euler",
    "coupling": "shared",
    "control_images": 0,
}


def settings_rows(settings: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """(name, value, departure) for each setting that is set; the departure is empty where there is none."""
    rows = []
    for key, value in settings.items():
        if value is None or value is False:
            continue
        text, stated = as_text(value), as_text(_PAPER.get(key, value))
        is_as_stated = text == stated or (key == "score" and text.endswith(stated))
        if key.startswith("sensitivity."):
            departure = "* not in the paper"
        else:
            departure = "" if is_as_stated else f"* paper: {stated}"
        rows.append((key, text, departure))
    return rows
