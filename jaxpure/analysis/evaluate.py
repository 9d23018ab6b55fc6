"""Robust accuracy in one call."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float, Int, Shaped

from jaxpure.analysis.doubts import doubts
from jaxpure.analysis.experiments import joined
from jaxpure.analysis.robustness import summarize_evaluation
from jaxpure.analysis.trial import Trial
from jaxpure.attacks.campaign import Standing
from jaxpure.attacks.suites import Protocol
from jaxpure.data.dataset import Dataset
from jaxpure.devices import default_batch
from jaxpure.errors import InputError
from jaxpure.protocols import Logits, Purify
from jaxpure.purifiers.baselines import Identity
from jaxpure.settings import require

_log = logging.getLogger("jaxpure")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The tables that `jaxpure evaluate` writes, and the attacked images by (purifier, attack, gradient)."""

    table: pd.DataFrame
    curve: pd.DataFrame
    cost: pd.DataFrame
    adjoint: pd.DataFrame | None
    attacked: dict[tuple[str, str, str], Float[np.ndarray, "batch h w c"]]
    warnings: list[str]


def evaluate(
    purifier: Purify | Mapping[str, Purify | None] | None,
    logits: Logits,
    images: Shaped[ArrayLike, "batch h w c"],
    labels: Int[ArrayLike, " batch"],
    *,
    attack: str | Sequence[str] = "pgd",
    gradient: str | Sequence[str] = "exact",
    norm: str = "linf",
    budget: float | None = None,
    iterations: int | None = None,
    step: float | None = None,
    eot: int | None = None,
    draws: int = 10,
    surrogate: int = 5,
    last_draw: bool = False,
    seed: int = 0,
    batch: int | None = None,
) -> Evaluation:
    """Attack `logits(purifier(keys, x))`, and score it on `draws` draws of noise that no attack saw.

    `purifier` is a callable, None for the bare classifier, or a mapping from names to either. Every purifier
    meets every `attack` under every `gradient` mode. Images are uint8 or in [0, 1], as NHWC or NCHW. The budget
    defaults to 8/255 for "linf" and 0.5 for "l2". The other arguments are the flags of `jaxpure evaluate`.

    >>> import jaxpure, numpy as np
    >>> x = np.full((4, 8, 8, 3), 0.5, np.float32) + np.float32([0.1, 0, 0])
    >>> result = jaxpure.evaluate(None, lambda x: x.mean((1, 2)), x, [0] * 4, budget=0.2, iterations=4)
    >>> result.table.loc[0, ["scoring", "clean", "robust"]].tolist()
    ['mean', np.float64(1.0), np.float64(0.0)]
    """
    protocol = Protocol(norm, budget, iterations, step, eot, draws, surrogate, last_draw, seed)
    require(batch is None or batch >= 1, "batch", batch, "1 or more")
    data = Dataset.from_arrays("The input", np.asarray(images), np.asarray(labels))
    named = purifier if isinstance(purifier, Mapping) else {"none" if purifier is None else "purifier": purifier}
    purifiers = {name: Identity() if purify is None else purify for name, purify in named.items()}
    attacks, gradients = ([names] if isinstance(names, str) else names for names in (attack, gradient))
    trial = Trial(
        purifiers, logits, attacks, gradients, protocol, batch or default_batch(data.image_size), data.image_size
    )
    if (top := data.require_labels().max()) >= trial.classes:
        raise InputError(f"The labels go up to {top}, but the classifier has {trial.classes} classes.")

    standings: dict[tuple[str, str, str], Standing] = {}
    results = []
    for cell in trial.cells:
        if (shared := trial.attacked_as(cell)) not in standings:
            standings[shared] = trial.campaign(cell, data).run()
        results.append(trial.score(cell, data, standings[shared], lambda _: None)[0])
    records = joined(results)
    tables, warnings = summarize_evaluation(records), doubts(records["evaluate"])
    for warning in warnings:
        _log.warning("%s", warning)
    attacked = {(*cell,): standings[trial.attacked_as(cell)]["images"] for cell in trial.cells}
    return Evaluation(
        tables["evaluate"],
        tables["evaluate_curve"],
        tables["evaluate_cost"],
        tables.get("evaluate_adjoint"),
        attacked,
        warnings,
    )
