"""Where a study's settings depart from the paper's."""

from collections.abc import Mapping
from typing import Any

from jaxpure.runs.study import Damping, Experiment, Injection, Study, Trajectory

_DEFAULTS = Study(trajectory=Trajectory(), injection=Injection(), horizon=Experiment(), damping=Damping()).flat()
_NOT_STATED = ("mean", "std", "image_size", "offset", "subset_seed", "seed", "precision", "batch", "preview", "crop")
_PAPER = {key: value for key, value in _DEFAULTS.items() if key not in _NOT_STATED} | {
    "score": "checkpoint_8.pth",
    "classifier": "one with 94.6% clean accuracy",
    "purifier": "diffusion",
    "coupling": "shared",
    "control_images": 0,
}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "none"
    if isinstance(value, float):
        return (
            f"{value * 255:g}/255"
            if 0 < value < 1 and round(value * 255, 9).is_integer() and round(value, 6) != value
            else f"{value:g}"
        )
    return str(value)


def settings_rows(settings: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """(name, value, departure) for each setting that is set; the departure is empty where there is none."""
    rows = []
    for key, value in settings.items():
        if value is None or value is False:
            continue
        text, stated = _text(value), _text(_PAPER.get(key, value))
        same = text == stated or (key == "score" and text.endswith(stated))
        departure = "* not in the paper" if key.startswith("sensitivity.") else "" if same else f"* paper: {stated}"
        rows.append((key, text, departure))
    return rows
