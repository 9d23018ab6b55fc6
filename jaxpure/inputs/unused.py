"""Which of the settings that name models and purifiers do nothing in a job."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened, UserFunction
from jaxpure.purifiers.options import PurifierOptions


def unused_with(models: Mapping[str, Opened], purifiers: Iterable[PurifierSource] = ()) -> set[str]:
    """`models` has the "score" and the "classifier", where the job loads them."""
    networks = {role: model for role, model in models.items() if not isinstance(model, UserFunction)}
    score, everything = networks.get("score"), [*models.values(), *(source.imported for source in purifiers)]
    is_used = {
        "score": "score" in models,
        "classifier": "classifier" in models,
        "precision": score is not None and not (isinstance(score, TorchModel) and score.in_torch),
        "schedule": score is not None,
        "prediction": score is not None,
        "mean": "classifier" in networks,
        "std": "classifier" in networks,
        "image_size": bool(networks),
        "ema": any("moving_average" in model.origin for model in networks.values()),
        "in_torch": any(isinstance(model, TorchModel) for model in everything),
    }
    return {name for name, used in is_used.items() if not used}


def taken_by_none(purifiers: Iterable[PurifierOptions], offered: Mapping[str, Any]) -> set[str]:
    """The names of the offered options whose values no purifier has."""
    taken = {(name, str(options.values.get(name)).strip().lower()) for options in purifiers for name in offered}
    return {name for name, value in offered.items() if (name, str(value).strip().lower()) not in taken}
