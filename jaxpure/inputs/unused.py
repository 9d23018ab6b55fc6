"""Finding the settings of models and purifiers that have no effect in a job."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxpure.inputs.purifiers import PurifierSource
from jaxpure.inputs.torch_models import TorchModel
from jaxpure.inputs.user_functions import Opened, UserFunction
from jaxpure.protocols import Role
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import same_value


def unused_with(models: Mapping[Role, Opened], purifiers: Iterable[PurifierSource]) -> set[str]:
    """Return the names of the settings that have no effect with these models and purifiers."""
    networks = {role: model for role, model in models.items() if not isinstance(model, UserFunction)}
    score, everything = networks.get("score"), [*models.values(), *(source.imported for source in purifiers)]
    is_used = {
        "score": "score" in models,
        "classifier": "classifier" in models,
        "precision": score is not None and not (isinstance(score, TorchModel) and score.in_torch),
        **dict.fromkeys(("schedule", "prediction", "attention_order", "heads", "head_width"), score is not None),
        "class_order": "classifier" in models,
        "mean": "classifier" in networks,
        "std": "classifier" in networks,
        "image_size": bool(networks),
        "ema": any("moving_average" in model.origin for model in networks.values()),
        "in_torch": any(isinstance(model, TorchModel) for model in everything),
    }
    return {name for name, used in is_used.items() if not used}


def taken_by_none(purifiers: Sequence[PurifierOptions], offered: Mapping[str, Any]) -> set[str]:
    """Return the names of the `offered` options whose values none of the purifiers uses."""
    return {name for name in offered if not any(same_value(own.values.get(name), offered[name]) for own in purifiers)}
