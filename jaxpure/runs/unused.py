"""Which of the settings that name models and purifiers do nothing in a job."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.user_functions import UserFunction
from jaxpure.purifiers.options import PurifierOptions


def unused_with(models: Mapping[str, Model | UserFunction]) -> set[str]:
    """`models` has the "score" and the "classifier", where the job loads them."""
    ours = {role: model for role, model in models.items() if isinstance(model, Model)}
    is_used = {
        "score": "score" in models,
        "classifier": "classifier" in models,
        "precision": "score" in ours,
        "mean": "classifier" in ours,
        "std": "classifier" in ours,
        "image_size": bool(ours),
        "ema": any("moving_average" in model.origin for model in ours.values()),
    }
    return {name for name, used in is_used.items() if not used}


def taken_by_none(purifiers: Iterable[PurifierOptions], offered: Mapping[str, Any]) -> set[str]:
    """The names of the offered options whose values no purifier has."""
    taken = {(name, str(getattr(options, name, None)).strip().lower()) for options in purifiers for name in offered}
    return {name for name, value in offered.items() if (name, str(value).strip().lower()) not in taken}
