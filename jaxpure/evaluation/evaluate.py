"""Robust accuracy in one call: the command's job, on objects in place of names, and in memory."""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float, Int, Shaped

from jaxpure import objects
from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError
from jaxpure.evaluation.attack_store import AttacksInMemory
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.evaluation.job import EvaluationChunk, EvaluationJob
from jaxpure.evaluation.settings import EvaluationOptions, with_default_attack
from jaxpure.evaluation.summaries import summarize_evaluation
from jaxpure.evaluation.warnings import find_cautions
from jaxpure.inputs.grey import Part, agreed_channels, purifier_parts
from jaxpure.protocols import Logits, Purify
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.counting import counted
from jaxpure.runs.devices import default_batch
from jaxpure.runs.job import ChunkResult, run_chunks
from jaxpure.runs.records import joined
from jaxpure.runs.warnings import texts, with_warnings
from jaxpure.settings import with_keywords

_log = logging.getLogger("jaxpure")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The tables that `jaxpure evaluate` writes, and the attacked images by (purifier, attack, gradient).

    With several budgets or seeds, a key is (purifier, attack, gradient, budget, seed).
    """

    table: pd.DataFrame
    curve: pd.DataFrame
    cost: pd.DataFrame
    adjoint: pd.DataFrame | None
    attacked: dict[tuple[Any, ...], Float[np.ndarray, "batch h w c"]]
    warnings: list[str]
    gradient: pd.DataFrame | None = None
    paired: pd.DataFrame | None = None
    checks: pd.DataFrame | None = None


@with_keywords(EvaluationOptions)
def evaluate(
    purifier: Purify | Mapping[str, Purify | None] | None,
    logits: Logits,
    images: Shaped[ArrayLike, "batch h w c"],
    labels: Int[ArrayLike, " batch"],
    **keywords: Any,
) -> Evaluation:
    """Attack `logits(purifier(keys, x))`, and score it on `draws` draws of noise that no attack saw.

    `purifier` is a callable, None for the bare classifier, or a mapping from names to either. Every purifier
    meets every `attack` under every `gradient` mode. The default is the auto attack, which chooses its own gradients; a
    `gradient` without an `attack` means PGD. `checks` says whether each result can be trusted.

    Images are uint8 or in [0, 1], as NHWC or NCHW, and grey ones are
    repeated for colour models. The budget defaults to 8/255 for "linf" and 0.5 for "l2". The keywords are the flags
    of `jaxpure evaluate`. As there, images go through in chunks, and the batch is halved if memory runs out.
    `attack` may hold functions, and `attacked` arrays; a mapping gives them names.

    >>> import jaxpure, numpy as np
    >>> x = np.full((4, 8, 8, 3), 0.5, np.float32) + np.float32([0.1, 0, 0])
    >>> result = jaxpure.evaluate(None, lambda x: x.mean((1, 2)), x, [0] * 4, budget=0.2, iterations=4)
    >>> result.table.loc[0, ["scoring", "clean", "robust"]].tolist()
    ['mean', np.float64(1.0), np.float64(0.0)]
    """
    keywords, given = objects.with_names(keywords, lists=("attack", "attacked"), taken=ATTACKS)
    options = EvaluationOptions(**with_default_attack(keywords))
    data = Dataset.from_arrays("The input", np.asarray(images), np.asarray(labels))
    named = purifier if isinstance(purifier, Mapping) else {"none" if purifier is None else "purifier": purifier}
    purifiers = {name: Identity() if purify is None else purify for name, purify in named.items()}
    parts = [Part("the classifier", logits, "classifier"), *purifier_parts(purifiers)]
    data, attacks = data.with_channels(agreed_channels(data.name, data.images, parts)), AttacksInMemory()
    purifiers = {name: counted(name, purify, data.image_shape) for name, purify in purifiers.items()}
    with objects.named(given):
        job = EvaluationJob(purifiers, logits, data, options, attacks, options.batch or default_batch(data.image_size))
    if (top := data.require_labels().max()) >= job.classes:
        raise InputError(f"The labels go up to {top}, but the classifier has {job.classes} classes.")
    if options.batch is None:
        job.fit_batch()

    results: list[ChunkResult] = []
    attacked: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.empty(data.images.shape, np.float32))

    key_length = 3 if len(options.budget) == len(options.seed) == 1 else None

    def keep(chunk: EvaluationChunk, result: ChunkResult, seconds: float) -> None:
        results.append(result)
        for plan in chunk.plans:
            finished = attacks.load(plan, chunk.rows, data[chunk.rows.start : chunk.rows.stop])
            assert finished
            attacked[plan.combination[:key_length]][chunk.rows] = finished.images

    run_chunks(job, job.plan({}), {}, keep)
    records = joined([result.records for result in results])
    tables = summarize_evaluation(records, options.scoring)
    cautions = find_cautions(records["evaluate"], tables)
    warnings = texts(cautions)
    for warning in warnings:
        _log.warning("%s", warning)
    return Evaluation(
        table=with_warnings("evaluate", tables["evaluate"], cautions, WORST_CASE),
        curve=tables["evaluate_curve"],
        cost=tables["evaluate_cost"],
        adjoint=tables.get("evaluate_adjoint"),
        attacked=dict(attacked),
        warnings=warnings,
        gradient=tables.get("evaluate_gradient"),
        paired=tables.get("evaluate_paired"),
        checks=tables["evaluate_checks"],
    )
