"""The inputs and targets of DISCO and of the opposite adversarial path, made once and kept in the cache."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int, UInt8

from jaxpure import files, hosts
from jaxpure.attacks.pgd import pgd, walk
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.devices import Spread, replicated
from jaxpure.diffusion.noise import image_keys
from jaxpure.download import cache_folder
from jaxpure.protocols import Images, Logits, as_pytree

_PIXELS_AT_ONCE = 100 * 32 * 32


def opposite_path(
    logits: Logits, images: Images, labels: Int[ArrayLike, " batch"], budget: float, steps: int
) -> Images:
    """The images after `steps` steps of a quarter of the L∞ budget against the attack's direction."""
    return walk(as_pytree(logits), jnp.asarray(images), jnp.asarray(labels), None, budget, -budget / 4, steps, "linf")


def _cached(
    data: Dataset, facts: Mapping[str, Any], make: Callable[[Dataset], Images], done: Callable[[int], Any]
) -> np.ndarray:
    name = hashlib.sha256(json.dumps({"data": data.digest(), **facts}, sort_keys=True).encode()).hexdigest()[:24]
    size, pieces = max(1, _PIXELS_AT_ONCE // data.image_size**2), []
    for start in range(0, len(data), size):
        path = cache_folder() / "pairs" / name / f"{start}.npy"
        if not path.exists():
            with files.atomic(path) as partial:
                np.save(partial, to_bytes(np.asarray(make(data[start : start + size]))))
        pieces.append(np.load(path))
        done(len(pieces[-1]))
    hosts.meet()
    return np.concatenate(pieces)


def make_pairs(
    logits: Logits, data: Dataset, settings: Mapping[str, Any], seed: int, done: Callable[[int], Any]
) -> tuple[UInt8[np.ndarray, "n h w 3"], UInt8[np.ndarray, "n h w 3"]]:
    """PGD's images and their targets, in 8 bits. `done` is told of both as they are made.

    `settings` holds `budget`, `iterations`, `opposite_steps` and, under `classifier`, what identifies `logits`.
    """
    budget, iterations, steps = (settings[key] for key in ("budget", "iterations", "opposite_steps"))
    common = {"classifier": settings["classifier"], "budget": budget}

    attacked = Spread(functools.partial(pgd, budget=budget, iterations=iterations), (None, 0, 0, 0), 0)
    opposed = Spread(functools.partial(opposite_path, budget=budget, steps=steps), (None, 0, 0), 0)
    logits = replicated(as_pytree(logits))

    def attack(part: Dataset) -> Images:
        return attacked(logits, part.floats(), part.require_labels(), image_keys(seed, part.ids))

    def oppose(part: Dataset) -> Images:
        return opposed(logits, part.floats(), part.require_labels())

    inputs = _cached(data, common | {"iterations": iterations, "seed": seed}, attack, done)
    return inputs, _cached(data, common | {"opposite_steps": steps}, oppose, done)
