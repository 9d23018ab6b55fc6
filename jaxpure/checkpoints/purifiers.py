"""Purifiers by name, with their trained weights."""

import functools
import os
from pathlib import Path
from typing import Any

from jaxpure.checkpoints.loading import Source, load_score, open_model
from jaxpure.checkpoints.store import Model
from jaxpure.errors import InputError
from jaxpure.models.tuning import tuned
from jaxpure.protocols import Purify, Score, as_pytree
from jaxpure.purifiers.catalogue import Method, method, split_name


def trained_model(name: str, settings: Method) -> Model | None:
    """The model that a purifier's `weights` name; None if it needs none. It never runs on random ones."""
    if not settings.trained_by:
        return None
    name, weights = split_name(name)[0], getattr(settings, "weights", None)
    command = f"'jaxpure train {settings.trained_by[0]} --out DIR'"
    if not (weights and Path(weights).expanduser().exists()):
        missing = f", and {weights} does not exist" if weights else ""
        raise InputError(
            f"{name} needs trained weights{missing}. Make them with {command}, then give {name}:weights=DIR."
        )
    model = open_model(weights)
    if model.role not in settings.trained_by:
        raise InputError(f"{weights} holds a {model.role} network, which {name} cannot use. Make one with {command}.")
    return model


def ready(model: Model | None) -> Any:
    """A purifier's own network, in float32 on every device: its work is in differences that half precision loses."""
    return model and tuned(model.network)


def load_purifier(name: str, score: Score | Source = "ddpm-cifar10", **options: Any) -> Purify:
    """Return `purify(keys, x)` for a name that `jaxpure list` shows, with options as keywords or in the name.

    `score` is a function or a source for `load_score`, and is loaded only if the purifier needs it. Trained
    purifiers take `weights`, the folder of `jaxpure train`. The result is a pytree, from [0, 1] to [0, 1].

    >>> import jaxpure, jax.numpy as jnp
    >>> purify = jaxpure.load_purifier("gdmp:distance=ssim", lambda x, s: -x, horizon=4)
    >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
    (2, 8, 8, 3)
    """
    settings = method(name, **{key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in options.items()})
    scoring = functools.cache(lambda: as_pytree(score) if callable(score) else load_score(score))
    return settings.make(scoring, ready(trained_model(name, settings)))
