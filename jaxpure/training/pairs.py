"""The inputs and targets of DISCO and of the opposite adversarial path, made once and kept in the cache."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int, UInt8

from jaxpure.attacks.pgd import attack_classifier
from jaxpure.attacks.settings import PGDSettings
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.devices import hosts
from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.errors import RunError
from jaxpure.models.adapters import predict_all
from jaxpure.protocols import Images, Logits, Progress, as_pytree
from jaxpure.storage import files
from jaxpure.storage.download import cache_folder
from jaxpure.training.settings import DiscoTraining

_PIXELS_AT_ONCE = 100 * 32 * 32


class Pairs(NamedTuple):
    """PGD's images and their targets, in 8 bits."""

    inputs: UInt8[np.ndarray, "n h w c"]
    targets: UInt8[np.ndarray, "n h w c"]


def opposite_path(
    logits: Logits, images: Images, labels: Int[ArrayLike, " batch"], budget: float, steps: int
) -> Images:
    """The images after `steps` steps of a quarter of the L∞ budget against the attack's direction."""
    return attack_classifier(logits, images, labels, None, PGDSettings(budget=budget, iterations=steps), descend=True)


def _cached(data: Dataset, facts: Mapping[str, Any], make: Callable[[Dataset], Images], done: Progress) -> np.ndarray:
    name = hashlib.sha256(json.dumps({"data": data.digest(), **facts}, sort_keys=True).encode()).hexdigest()[:24]
    size, pieces = max(1, _PIXELS_AT_ONCE // data.image_size**2), []
    for start in range(0, len(data), size):
        path = cache_folder() / "pairs" / name / f"{start}.npy"
        if not path.exists():
            some = data[start : start + size]
            images = np.asarray(make(some))
            for image in some.ids[~np.isfinite(images).all((1, 2, 3))]:
                raise RunError(f"The classifier's gradient is not finite in the attack on image {image}.")
            with files.atomic(path) as partial:
                np.save(partial, to_bytes(images))
        pieces.append(np.load(path))
        done(len(pieces[-1]))
    hosts.meet()
    return np.concatenate(pieces)


def make_pairs(
    logits: Logits, identity: Mapping[str, Any], data: Dataset, settings: DiscoTraining, done: Progress
) -> Pairs:
    """`identity` is that of `logits`. `done` is told of inputs and of targets as they are made."""
    budget, steps, seed = settings.budget, settings.opposite_steps, settings.seed
    attacked = Sharded(functools.partial(attack_classifier, settings=settings.attack), (None, 0, 0, 0), 0)
    opposed = Sharded(functools.partial(opposite_path, budget=budget, steps=steps), (None, 0, 0), 0)
    logits = replicated(as_pytree(logits))

    def attack(some: Dataset) -> Images:
        predict_all(logits, some.floats(), some.ids)  # Names an image whose logits are not finite.
        return attacked(logits, some.floats(), some.require_labels(), image_keys(seed, some.ids))

    def oppose(some: Dataset) -> Images:
        return opposed(logits, some.floats(), some.require_labels())

    common = {"classifier": identity, "budget": budget}
    return Pairs(
        _cached(data, common | {"iterations": settings.iterations, "seed": seed}, attack, done),
        _cached(data, common | {"opposite_steps": steps}, oppose, done),
    )
