"""The standard protocol of docs/protocol.md. It fixes the images, the attack and the scoring, and never the defence.

These functions accept settings as a mapping, since the settings may be read from a run's `run.json`.
"""

from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.settings import standard_budget
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.evaluation.settings import is_imagenet
from jaxpure.settings import as_text, same_value

ATTACK = "auto"
_IMAGES = {"images": 512, "offset": 0, "subset_seed": None, "subset_size": None, "classes": None}
_ATTACK = {"attack": (ATTACK,), "max_calls": None, "step": None, "target": None, "quantize": False}
_SCORING = {"draws": 20, "scoring": "mean", "seed": (0,)}
_DATA = "the test set of CIFAR-10, CIFAR-100 or ImageNet"


def stated_threat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """RobustBench's budget for the run's data and norm. On ImageNet, RobustBench has only L∞."""
    if not is_imagenet(settings):
        return {"budget": (standard_budget(settings["norm"]),)}
    if settings["norm"] != "linf":
        return {"norm": "linf"}
    return {"norm": "linf", "budget": (standard_budget("linf", imagenet=True),)}


def stated_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The protocol's settings for the run's data and norm."""
    return _IMAGES | stated_threat(settings) | _ATTACK | _SCORING


def benchmark_data(settings: Mapping[str, Any], digest: str) -> str | None:
    """RobustBench's name for the run's data, if that is known to be one of its test sets."""
    if digest == CIFAR10_TEST:
        return "cifar10"
    name = settings["data"].lower()
    return name if name in ("cifar100", "imagenet") and not settings.get("labels") else None


def departures(settings: Mapping[str, Any], digest: str) -> dict[str, str]:
    """The protocol's value of each setting that departs from it. Further attacks can only lower an accuracy."""
    stated = stated_settings(settings)
    if ATTACK in settings["attack"]:
        del stated["attack"]
    stated |= {key: getattr(ATTACKS[ATTACK], key) for key in ("iterations", "eot") if settings[key] is not None}
    found = {key: as_text(value).lower() for key, value in stated.items() if not same_value(settings.get(key), value)}
    return found | ({} if benchmark_data(settings, digest) else {"data": _DATA})
