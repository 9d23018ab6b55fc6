"""The settings that a protocol fixes: DiffPure's (Nie et al. 2022), Lee and Kim's (2023), or the standard one.

These functions accept settings as a mapping, since the settings may be read from a run's `run.json`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.evaluation import standard
from jaxpure.evaluation.settings import (
    DEFAULT_IMAGES,
    ENSEMBLE,
    STANDARD,
    Subsets,
    diffpure_attacks,
    is_imagenet,
    subsets_of,
)
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.settings import as_text, same_value

_ADM_SIDE = 256
_SURROGATE = 5
_SCORINGS = {
    "diffpure": {"autoattack-rand": "mean", "bpda-eot": ENSEMBLE},
    "lee-kim": {"diffpure": "mean", "multi-round": "majority"},
}
"""The scoring of each attack in DiffPure's paper, and of each purifier in Lee and Kim's.

Where a paper scores on one noise sample, that is an estimate of the `mean` scoring.
"""

Identities = Mapping[str, Mapping[str, Any]]


def _diffpure(settings: Mapping[str, Any]) -> dict[str, Any]:
    attacks = diffpure_attacks(settings)
    stated: dict[str, Any] = {"attack": attacks, "gradient": ("adjoint",), "last_draw": True}
    if "bpda-eot" in attacks:
        stated |= {"step": 2 / 255, "draws": 150}
    scoring = ENSEMBLE if attacks == ("bpda-eot",) else "mean"
    return stated | {"scoring": scoring, "subset_size": subsets_of(settings).size}


def _lee_kim(settings: Mapping[str, Any]) -> dict[str, Any]:
    attack = "pgd" if settings["norm"] == "linf" else "pgd-sign"
    stated = {"attack": (attack,), "gradient": ("surrogate",), "surrogate": _SURROGATE, "step": 0.007, "eot": 20}
    stated |= {"iterations": 20 if is_imagenet(settings) else 200, "images": DEFAULT_IMAGES, "subset_size": None}
    votes = any(re.search(r"(^|=)multi-round\s*(:|$)", text.lower()) for text in settings.get("purifier", ()))
    return stated | ({"scoring": "majority", "draws": 10} if votes else {"scoring": "mean"})


def stated_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the run's protocol gives for its data, norm, attacks and purifiers, if it has a protocol."""
    if not settings.get("protocol"):
        return {}
    if settings["protocol"] == STANDARD:
        return standard.stated_settings(settings)
    threat = standard.stated_threat(settings)
    common = {"subset_seed": 0, "offset": 0, "classes": None, "target": None, "quantize": False, "attacked": None}
    common |= {"max_calls": None}
    return common | threat | (_diffpure if settings["protocol"] == "diffpure" else _lee_kim)(settings)


def stated_options(settings: Mapping[str, Any], method: str | None) -> dict[str, Any]:
    """The options that the protocol sets for a built-in purifier, or none if its paper did not evaluate that one."""
    if settings.get("protocol") in ("diffpure", "lee-kim") and method == "diffpure":
        on_cifar = {"horizon": 100 if settings["norm"] == "linf" else 75}
        return ({"horizon": 150, "size": _ADM_SIDE} if is_imagenet(settings) else on_cifar) | {"clip": False}
    if settings.get("protocol") == "lee-kim" and method == "multi-round":
        surrogate = "merged" if settings["surrogate"] == _SURROGATE else "longer"
        on_imagenet = {"rounds": "30x4+50x2+200x2", "size": _ADM_SIDE} if is_imagenet(settings) else {}
        return on_imagenet | {"sampler": "posterior", "clip": False, "surrogate": surrogate}
    return {}


def has_ensemble(settings: Mapping[str, Any]) -> bool:
    """Whether the run's tables include the ensemble scoring."""
    return settings.get("scoring") == ENSEMBLE or settings.get("protocol") == "diffpure"


def _for_each(values: Mapping[str, Any], differing: Iterable[str]) -> str:
    """The values of the `differing` attacks or purifiers, each with its name if the run has others too."""
    return ", ".join(f"{values[name]} for {name}" if len(values) > 1 else str(values[name]) for name in differing)


def _scoring_departure(settings: Mapping[str, Any], inputs: Identities) -> str:
    """A run has one scoring, so it departs from the paper if its attacks or purifiers had different ones there."""
    by_purifier = settings["protocol"] == "lee-kim"
    present = [own.get("method") for own in inputs.values()] if by_purifier else diffpure_attacks(settings)
    own = {name: scoring for name, scoring in _SCORINGS[settings["protocol"]].items() if name in present}
    return _for_each(own, [name for name, scoring in own.items() if scoring != settings.get("scoring")])


def _subsets_departure(settings: Mapping[str, Any]) -> str:
    """A run has one set of images, so it departs from the paper if its attacks had different ones there."""
    own = {name: subsets_of({**settings, "attack": [name]}) for name in diffpure_attacks(settings)}
    is_whole = settings["images"] == settings.get("protocol_images")
    taken = Subsets(subsets_of(settings).number, settings.get("subset_size", 0)) if is_whole else None
    return _for_each(own, [name for name, subsets in own.items() if subsets != taken])


def departures(settings: Mapping[str, Any], inputs: Identities) -> dict[str, str]:
    """The protocol's value of each setting that departs from it."""
    if settings.get("protocol") == STANDARD:
        return standard.departures(settings, inputs["data"]["sha256"])
    stated = stated_settings(settings)
    if not stated:
        return {}
    for key in ("iterations", "eot"):
        own = [getattr(ATTACKS[name], key) for name in stated["attack"]]
        if key not in stated and any(settings[key] not in (None, value) for value in own):
            stated[key] = own
    found = {"images": _subsets_departure(settings)} if settings["protocol"] == "diffpure" else {}
    found |= {key: as_text(value).lower() for key, value in stated.items() if not same_value(settings.get(key), value)}
    found["scoring"] = _scoring_departure(settings, inputs) or found.get("scoring", "")
    score, architecture = ("ADM", "adm") if is_imagenet(settings) else ("DDPM++", "ncsnpp")
    if inputs.get("score", {}).get("architecture", architecture) != architecture:
        found["score"] = score
    if not is_imagenet(settings) and inputs["data"]["sha256"] != CIFAR10_TEST:
        found["data"] = "CIFAR-10's test set"
    return {key: value for key, value in found.items() if value}


def option_departures(settings: Mapping[str, Any], inputs: Identities) -> Iterator[tuple[str, str]]:
    """Yield each option in which a purifier of the paper departs from the protocol, with the protocol's value."""
    for key, identity in inputs.items():
        if stated := stated_options(settings, identity.get("method")):
            for option, value in PURIFIERS[identity["method"]](**stated).values.items():
                if identity.get(option, value) != value:
                    yield f"the {option} of {key.removeprefix('purifier ')}", as_text(value).lower()
