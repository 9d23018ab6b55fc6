"""The inputs and targets of DISCO and of the opposite adversarial path, made once and kept in the cache."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxpure.activity import doing
from jaxpure.attacks.on_classifier import ClassifierAttack
from jaxpure.attacks.settings import PGDSettings
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.devices import hosts
from jaxpure.protocols import Logits, Progress
from jaxpure.storage import files
from jaxpure.storage.download import cache_folder
from jaxpure.training.settings import DiscoTraining

_PIXELS_AT_ONCE = 100 * 32 * 32


class Pairs(NamedTuple):
    """The images that PGD attacked, and their training targets, in 8 bits."""

    inputs: UInt8[np.ndarray, "n h w c"]
    targets: UInt8[np.ndarray, "n h w c"]


def _cached(data: Dataset, facts: Mapping[str, Any], make: ClassifierAttack, done: Progress) -> np.ndarray:
    name = hashlib.sha256(json.dumps({"data": data.digest(), **facts}, sort_keys=True).encode()).hexdigest()[:24]
    size, pieces = max(1, _PIXELS_AT_ONCE // data.image_size**2), []
    for start in range(0, len(data), size):
        path = cache_folder() / "pairs" / name / f"{start}.npy"
        if not path.exists():
            images = make(data[start : start + size])
            with files.atomic(path) as partial:
                np.save(partial, to_bytes(images))
        pieces.append(np.load(path))
        done(len(pieces[-1]))
    hosts.meet()
    return np.concatenate(pieces)


@doing("Attacking the training images", compiles="the attack")
def make_pairs(
    logits: Logits, identity: Mapping[str, Any], data: Dataset, settings: DiscoTraining, done: Progress
) -> Pairs:
    """Attack the images, and make their targets by steps against the attack. `identity` identifies the classifier."""
    budget, steps, seed = settings.budget, settings.opposite_steps, settings.seed
    attack = ClassifierAttack(logits, settings.attack, seed)
    oppose = ClassifierAttack(logits, PGDSettings(budget=budget, iterations=steps), seed, descend=True)
    common = {"classifier": identity, "budget": budget}
    return Pairs(
        _cached(data, common | {"iterations": settings.iterations, "seed": seed}, attack, done),
        _cached(data, common | {"opposite_steps": steps}, oppose, done),
    )
