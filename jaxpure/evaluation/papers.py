"""The published protocols: DiffPure's (Nie et al. 2022), and Lee and Kim's of 2023.

Settings come as a mapping here, since they are read from a run's `run.json` too.
"""

from collections.abc import Mapping
from typing import Any

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.evaluation.settings import ENSEMBLE, is_imagenet
from jaxpure.settings import as_text, same_value

_ADM_SIDE = 256


def _diffpure(settings: Mapping[str, Any]) -> dict[str, Any]:
    attacks = tuple(name for name in settings["attack"] if name in ("autoattack-rand", "bpda-eot"))
    stated = {"attack": attacks or ("autoattack-rand",), "gradient": ("adjoint",), "last_draw": True, "subset_seed": 0}
    if "bpda-eot" in attacks:
        stated |= {"step": 2 / 255, "draws": 150}
    return stated | ({"images": 200, "scoring": ENSEMBLE} if attacks == ("bpda-eot",) else {})


def _lee_kim(settings: Mapping[str, Any]) -> dict[str, Any]:
    attack = "pgd" if settings["norm"] == "linf" else "pgd-sign"
    stated = {"attack": (attack,), "gradient": ("surrogate",), "surrogate": 5, "step": 0.007, "eot": 20}
    return stated | {"iterations": 20 if is_imagenet(settings) else 200}


def stated_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the run's protocol gives for its data, norm and attacks, if it has a protocol."""
    if not settings.get("protocol"):
        return {}
    threat: dict[str, Any] = {"budget": (8 / 255 if settings["norm"] == "linf" else 0.5,)}
    if is_imagenet(settings):
        threat = {"norm": "linf"} | ({"budget": (4 / 255,)} if settings["norm"] == "linf" else {})
    common = {"images": 512, "offset": 0, "classes": None, "target": None, "quantize": False, "attacked": None}
    return common | threat | (_diffpure if settings["protocol"] == "diffpure" else _lee_kim)(settings)


def stated_options(settings: Mapping[str, Any], method: str | None) -> dict[str, Any]:
    """The options that the protocol gives a built-in purifier. Both papers state those of DiffPure alone."""
    if not settings.get("protocol") or method != "diffpure":
        return {}
    on_cifar = {"horizon": 100 if settings["norm"] == "linf" else 75}
    options = {"horizon": 150, "size": _ADM_SIDE} if is_imagenet(settings) else on_cifar
    return options | ({"clip": False} if settings["protocol"] == "diffpure" else {})


def has_ensemble(settings: Mapping[str, Any]) -> bool:
    """Whether the run's tables include the ensemble scoring."""
    return settings.get("scoring") == ENSEMBLE or settings.get("protocol") == "diffpure"


def departures(settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The protocol's value of each setting that departs from it."""
    stated = stated_settings(settings)
    if not stated:
        return {}
    for key in ("iterations", "eot"):
        own = [getattr(ATTACKS[name], key) for name in stated["attack"]]
        if key not in stated and any(settings[key] not in (None, value) for value in own):
            stated[key] = own
    found = {key: as_text(value).lower() for key, value in stated.items() if not same_value(settings[key], value)}
    score, architecture = ("ADM", "adm") if is_imagenet(settings) else ("DDPM++", "ncsnpp")
    if inputs.get("score", {}).get("architecture", architecture) != architecture:
        found["score"] = score
    if not is_imagenet(settings) and inputs["data"]["sha256"] != CIFAR10_TEST:
        found["data"] = "CIFAR-10's test set"
    return found
